"""Projects that use an installation through find_package or pkg-config."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import millpond
from c.fixtures import install, output_of
from support import ROOT

pytest_plugins = ["c.fixtures", "packages.users"]

PROGRAMS = {
    "main.c": """
#include <millpond.h>
int main(void)
{
    millpond_store *store;
    millpond_stream *stream;
    int n = 7;
    return millpond_open("out", "memory=16M", &store) || millpond_stream_open(store, "s", 0, &stream)
        || millpond_protect(stream, "n", MILLPOND_I32, 0, 0, 0, 0, 0, &n) || millpond_checkpoint(stream, 0)
        || millpond_close(store);
}
""",
    "main.f90": """
program main
    use millpond
    type(millpond_store) :: store
    type(millpond_stream) :: stream
    integer, target :: n = 7
    call millpond_open('out', store, 'memory=16M')
    call millpond_stream_open(store, 's', stream)
    call millpond_protect(stream, 'n', n)
    call millpond_checkpoint(stream, 0)
    call millpond_close(store)
end program
""",
}


def configure(prefix, languages, *lines):
    for name, text in PROGRAMS.items():
        Path(name).write_text(text)
    head = ["cmake_minimum_required(VERSION 3.13)", f"project(user {languages})"]
    Path("CMakeLists.txt").write_text("\n".join([*head, *lines, ""]))
    # As some distributions' compilers link, so that the order of libraries matters.
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed"]
    return subprocess.run(["cmake", "-B", "build", *options], capture_output=True, text=True)


def build_project(prefix, languages, *lines):
    configured = configure(prefix, languages, *lines)
    assert (configured.returncode, configured.stderr) == (0, "")
    output_of("cmake", "--build", "build")


def program(name, source, target):
    return f"add_executable({name} {source})\ntarget_link_libraries({name} PRIVATE Millpond::{target})"


def check(spawn, program, static):
    spawn([program]).finish()
    with millpond.open("out", mode="r") as store:
        assert store.stream("s")[0]["n"][...] == 7
    shutil.rmtree("out")
    assert ("[libmillpond.so.0]" in output_of("readelf", "--dynamic", program)) != static


@pytest.mark.parametrize("language", ["C", "Fortran"])
def test_a_user_runs_the_main_job_from_the_manuals_projects(user, language):
    install(f"PREFIX={user.home}/.local")
    for way in ("cmake", "pkg-config"):
        folder = user.folder(way)
        user.run_main_job(user.build_main_job(language, folder, way), folder)


@pytest.mark.parametrize(("language", "source"), [("C", "main.c"), ("Fortran", "main.f90")])
def test_both_libraries_link_from_a_prefix_that_was_moved(spawn, tmp_path, language, source):
    install(f"PREFIX={tmp_path}/first")
    moved = (tmp_path / "first").rename(tmp_path / "a user's second")
    build_project(
        moved,
        language,
        "find_package(Millpond REQUIRED)\nfind_package(Millpond REQUIRED)",
        program("shared", source, "millpond"),
        program("static", source, "millpond_static"),
        "add_custom_target(ask ALL COMMAND Millpond::command --version > version)",
    )
    check(spawn, "build/shared", static=False)
    check(spawn, "build/static", static=True)
    assert millpond.__version__ in Path("build/version").read_text()
    assert not list(Path("build").rglob("millpond.mod"))
    for file in moved.glob("lib/cmake/Millpond/*"):
        assert str(ROOT) not in file.read_text()


def test_a_project_with_another_fortran_compiler_compiles_the_module(spawn, prefix, monkeypatch):
    monkeypatch.setenv("CMAKE_GENERATOR", "Ninja")
    build_project(
        prefix,
        "Fortran",
        "set(CMAKE_Fortran_COMPILER_VERSION 99.1)",
        "find_package(Millpond REQUIRED COMPONENTS fortran fortran_mpi)",
        program("shared", "main.f90", "fortran"),
        program("static", "main.f90", "fortran_mpi_static"),
    )
    assert list(Path("build").rglob("millpond.mod"))
    check(spawn, "build/shared", static=False)
    check(spawn, "build/static", static=True)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ("99", 'compatible with requested version "99"'),
        ("COMPONENTS fortran", "needs Fortran to be enabled before find_package"),
        ("COMPONENTS cobol", "has no component cobol"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(prefix, request_, message):
    refused = configure(prefix, "NONE", f"find_package(Millpond {request_} REQUIRED)")
    assert refused.returncode and message in " ".join(refused.stderr.split())


def test_pkg_config_links_the_static_library_from_a_prefix_that_was_moved(spawn, tmp_path):
    install(f"PREFIX={tmp_path}/first")
    moved = (tmp_path / "first").rename(tmp_path / "second")
    Path("main.c").write_text(PROGRAMS["main.c"])
    script = "cc main.c -o main $(pkg-config --define-prefix --cflags --libs millpond-static)"
    output_of("sh", "-c", script, env=os.environ | {"PKG_CONFIG_PATH": str(moved / "lib/pkgconfig")})
    check(spawn, "./main", static=True)
