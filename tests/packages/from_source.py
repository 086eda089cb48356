"""`make test-packages`: a user who is not root builds everything, by the commands in docs/install.md.

The tests share one user and one target folder, so that the crates of others are compiled once.
"""

import shutil
import subprocess
from pathlib import Path

import pytest

import millpond
from c.fixtures import output_of
from manual import blocks
from packages.users import new_user
from support import ROOT

NAME = f"millpond-{millpond.__version__}"


@pytest.fixture(scope="module")
def builder():
    """Has the tests' Rust, and no crates."""
    with new_user() as user:
        rust = Path(output_of("rustc", "--print", "sysroot").strip())
        if user.run('[ -x "$RUST/bin/cargo" ] || echo closed', RUST=rust):
            for part in ("bin", "lib"):
                shutil.copytree(rust / part, user.home / "rust" / part, symlinks=True)
            rust = user.home / "rust"
            user.give(rust)
        user.run('mkdir tools cargo; ln -s "$RUST/bin/cargo" "$RUST/bin/rustc" tools', RUST=rust)
        user.variables["PATH"] += f":{user.home}/tools"
        user.variables |= {"CARGO_HOME": user.home / "cargo", "CARGO_TARGET_DIR": user.home / "target"}
        user.variables["MATURIN_PEP517_ARGS"] = f"--profile {user.variables.get('CARGO_PROFILE', 'release')}"
        yield user


@pytest.fixture(scope="module")
def unpacked(builder):
    """The source archive, built and installed with no network."""
    pack, build = blocks("docs/install.md", "sh", "Without a network")
    output_of("sh", "-ec", pack, cwd=ROOT)
    for file in ROOT.glob(f"dist/{NAME}.tar.gz*"):
        builder.give(shutil.copy(file, builder.home))
    assert builder.run("tail -n +3 /proc/net/dev | cut -d: -f1", offline=True).split() == ["lo"]
    assert list((builder.home / "cargo").iterdir()) == []
    builder.run(build, offline=True)
    return builder.home / NAME


@pytest.mark.parametrize("language", ["C", "Fortran"])
def test_the_main_job_runs_from_the_source_archive(builder, unpacked, language):
    folder = builder.folder(language)
    builder.run_main_job(builder.build_main_job(language, folder, "cmake"), folder)


def test_cmake_builds_and_installs_without_make(builder, unpacked):
    _, script = blocks("docs/install.md", "sh", "C, Fortran and the command")
    home = builder.folder("other home")
    builder.run(script, unpacked, offline=True, HOME=home, CMAKE_GENERATOR="Ninja")
    assert millpond.__version__ in builder.run("other\\ home/.local/bin/millpond --version")
    assert (home / ".local/lib/libmillpond.a").is_file()
    assert (home / ".local/share/millpond/fortran/millpond.f90").is_file()
    assert not (home / ".local/lib/libmillpond_fortran.a").exists()


def test_the_main_job_runs_from_a_wheel_of_the_source_archive(builder, unpacked):
    _, script = blocks("docs/install.md", "sh", "Python")
    builder.run(f'python3 -m venv "$HOME/wheel"\n. "$HOME/wheel/bin/activate"\n{script}', unpacked)
    builder.run_python_job(builder.home / "wheel")


def test_pip_installs_the_source_archive_with_no_network(builder, unpacked):
    builder.run("python3 -m venv offline; offline/bin/pip install 'maturin<2' numpy")
    script = '. "$HOME/offline/bin/activate"; pip install --no-build-isolation .'
    builder.run(script, unpacked, offline=True)
    builder.run_python_job(builder.home / "offline")


def test_the_main_job_runs_from_pip_install_of_a_git_address(builder, unpacked):
    clone = builder.home / "clone"
    subprocess.run(["git", "clone", "--quiet", "--no-hardlinks", ROOT, clone], check=True)
    builder.give(clone)
    # The clone has no crates. With the archive's, those that are compiled stay so.
    config = (unpacked / ".cargo/config.toml").read_text().replace('"vendor"', f'"{unpacked}/vendor"')
    (builder.home / "cargo/config.toml").write_text(config)
    script, _ = blocks("docs/install.md", "sh", "Python")
    builder.run(script, clone)
    shutil.rmtree(clone)
    builder.run_python_job(builder.home / "venv")
