"""maturin's build backend, which builds one library, extended to put the preload library in the package."""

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

LIBRARY = Path("bindings/python/millpond/libmillpond_posix.so")
Settings = dict[str, Any] | None

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def build_library(config_settings: Settings) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--target")
    given, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(config_settings))
    if not shutil.which("cargo"):
        raise SystemExit("Millpond is built with cargo, which is not on PATH; install Rust first")
    command = ["cargo", "build", "--locked", "--lib", "--message-format=json-render-diagnostics"]
    command += [f"--{name}={value}" for name, value in vars(given).items() if value]
    # With the other two, cargo chooses the features that the extension has, and builds no dependency twice.
    command += [f"--package=millpond-{name}" for name in ("posix", "c", "cli")]
    messages = map(json.loads, subprocess.check_output(command).splitlines())
    files = (Path(name) for message in messages for name in message.get("filenames", []))
    # A running program may have the old one mapped.
    LIBRARY.unlink(missing_ok=True)
    shutil.copy(next(file for file in files if file.name == LIBRARY.name), LIBRARY)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    build_library(config_settings)
    try:
        return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    finally:
        LIBRARY.unlink()


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    build_library(config_settings)
    return maturin.build_editable(wheel_directory, config_settings, metadata_directory)
