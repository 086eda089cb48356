"""maturin's build backend, which builds one library, extended to put the preload libraries in the package."""

import argparse
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import (  # noqa: F401
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

PACKAGE = Path("bindings/python/millpond")
LIBRARIES = [PACKAGE / f"libmillpond_{name}.so" for name in ("posix", "rank")]
# The command compiles it against the user's MPI.
MPI_LAYER = PACKAGE / "mpi"
Settings = dict[str, Any] | None

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def add_preloads(config_settings: Settings) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--target")
    given, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(config_settings))
    if not shutil.which("cargo"):
        raise SystemExit("Millpond is built with cargo, which is not on PATH; install Rust first")
    command = ["cargo", "build", "--locked", "--lib", "--message-format=json-render-diagnostics"]
    command += [f"--{name}={value}" for name, value in vars(given).items() if value]
    # With the other two, cargo chooses the features that the extension has, and builds no dependency twice.
    command += [f"--package=millpond-{name}" for name in ("posix", "rank", "c", "cli")]
    messages = map(json.loads, subprocess.check_output(command).splitlines())
    files = {Path(name).name: name for message in messages for name in message.get("filenames", [])}
    # A running program may have the old ones mapped.
    remove_additions()
    for library in LIBRARIES:
        shutil.copy(files[library.name], library)
    shutil.copytree("preload/mpi", MPI_LAYER)


def remove_additions() -> None:
    for library in LIBRARIES:
        library.unlink(missing_ok=True)
    shutil.rmtree(MPI_LAYER, ignore_errors=True)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    add_preloads(config_settings)
    try:
        return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    finally:
        remove_additions()


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    add_preloads(config_settings)
    return maturin.build_editable(wheel_directory, config_settings, metadata_directory)
