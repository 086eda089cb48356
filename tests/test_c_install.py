"""What `make install` puts in a prefix, and that the header tells the truth about the library."""

import os
import re
import shutil
import subprocess

import pytest

import millpond
from c.fixtures import STRICT, install, output_of, pkg_config
from support import ROOT

pytest_plugins = ["c.fixtures"]

C_TYPES = {
    "Text": "char const *",
    "Axes": "int64_t const *",
    "c_char": "char",
    "c_int": "int",
    "c_void": "void",
    "f64": "double",
    "i64": "int64_t",
    "u64": "uint64_t",
    "StoreHandle": "millpond_store",
    "StreamHandle": "millpond_stream",
    "WriterHandle": "millpond_writer",
    "Step": "millpond_step",
    "Follower": "millpond_follower",
    "Transaction": "millpond_transaction",
    "Service": "millpond_service",
    "Table": "millpond_table",
    "Record": "millpond_record",
    "ScanHandle": "millpond_scan",
    "Stats": "millpond_stats",
    "File": "millpond_file",
    "Source": "void const *",
    "Room": "void *",
    "RawBytes": "millpond_bytes const",
    "IndexKeys": "millpond_index_key const *",
}


def c_type(rust):
    if pointer := re.fullmatch(r"Option<&(.+)>|Option<Box<(.+)>>|Out<(.+)>|\*mut (.+)", rust):
        return f"{c_type(pointer[pointer.lastindex])} *"
    if rust.startswith("*const "):
        return f"{c_type(rust.removeprefix('*const '))} const *"
    return C_TYPES[rust.split("::")[-1]]


def exported_functions():
    """Each one's result and parameters as C types, read from the Rust source."""
    source = "".join(path.read_text() for path in (ROOT / "bindings/c/src").rglob("*.rs"))
    return {
        name: (c_type(result), [c_type(rust.strip()) for rust in re.findall(r"\w+: ([^,]+)", parameters)])
        for name, parameters, result in re.findall(r'extern "C" fn (\w+)\(([^)]*)\) -> ([^{]+) \{', source)
    }


def test_the_library_exports_what_the_header_declares_and_no_more(prefix):
    header = re.sub(r"/\*.*?\*/", "", (prefix / "include/millpond.h").read_text(), flags=re.DOTALL)
    symbols = output_of(
        "nm", "--dynamic", "--defined-only", "--format=just-symbols", prefix / "lib/libmillpond.so"
    )
    assert set(symbols.split()) == set(re.findall(r"(millpond_\w+)\(", header)) == set(exported_functions())
    static = ["--extern-only", "--defined-only", "--format=just-symbols", prefix / "lib/libmillpond.a"]
    assert set(output_of("nm", *static).split()) == set(exported_functions())


def test_the_header_has_the_signatures_of_the_source(build, tmp_path):
    """A declaration that differs from the header's does not compile."""
    lines = [
        f"{result} {name}({', '.join(parameters) or 'void'});"
        for name, (result, parameters) in exported_functions().items()
    ]
    (tmp_path / "again.c").write_text("\n".join(["#include <millpond.h>", *lines, "int main(void) {}\n"]))
    build(tmp_path / "again.c")


def test_every_function_takes_nulls_and_zeros(build, spawn, tmp_path):

    def status(name):
        return "MILLPOND_OK" if name.endswith(("close", "abandon", "fail")) else "MILLPOND_ERR_INVALID"

    lines = [
        f"CHECK({name}({', '.join('0' * len(parameters))}) == {status(name)});"
        for name, (result, parameters) in exported_functions().items()
        if result == "int"
    ]
    (tmp_path / "nulls.c").write_text("\n".join(['#include "check.h"', "int main(void) {", *lines, "}\n"]))
    spawn([build(tmp_path / "nulls.c", f"-I{ROOT}/tests/c")]).finish()


@pytest.mark.parametrize(("compiler", "header"), [("c++", "millpond.h"), ("mpicxx", "millpond_mpi.h")])
def test_cxx_can_use_the_headers(prefix, spawn, tmp_path, compiler, header):
    source = f"#include <{header}>\n#include <cstdio>\nint main() {{ std::puts(millpond_version()); }}\n"
    (tmp_path / "main.cpp").write_text(source)
    flags = ["-std=c++11", "-DOMPI_SKIP_MPICXX", *STRICT, *pkg_config(prefix, "--cflags", "--libs")]
    output_of(compiler, "main.cpp", "-o", "main", *flags)
    assert spawn(["./main"]).finish().split() == pkg_config(prefix, "--modversion") == [millpond.__version__]


def test_the_library_has_a_versioned_soname_and_needs_no_mpi(prefix):
    dynamic = output_of("readelf", "--dynamic", prefix / "lib/libmillpond.so")
    assert "[libmillpond.so.0]" in dynamic
    assert "libmpi" not in dynamic


def test_the_library_outlives_dlclose(prefix, build, spawn):
    assert "NODELETE" in output_of("readelf", "--dynamic", prefix / "lib/libmillpond.so")
    spawn([build("unload.c", "-ldl", link=False), prefix / "lib/libmillpond.so.0"]).finish()


def test_destdir_stages_an_install_for_another_prefix(tmp_path):
    install("PREFIX=/opt/pond", f"DESTDIR={tmp_path}/stage")
    staged = tmp_path / "stage/opt/pond"
    files = {str(path.relative_to(staged)) for path in (tmp_path / "stage").rglob("*") if path.is_file()}
    assert {name for name in files if "/millpond_m_" not in name} == {
        "bin/millpond",
        "include/millpond.h",
        "include/millpond_mpi.h",
        "include/millpond-fortran/millpond.mod",
        *(f"lib/cmake/Millpond/Millpond{name}.cmake" for name in ("Config", "ConfigVersion", "Fortran")),
        "lib/libmillpond.a",
        "lib/libmillpond_fortran.a",
        "lib/libmillpond.so",
        "lib/libmillpond.so.0",
        f"lib/libmillpond.so.{millpond.__version__}",
        "lib/libmillpond_posix.so",
        "lib/libmillpond_rank.so",
        *(f"lib/pkgconfig/millpond{kind}.pc" for kind in ("", "-static", "-fortran")),
        "share/millpond/LICENSE",
        *(f"share/millpond/fortran/{path.name}" for path in (ROOT / "bindings/fortran").iterdir()),
        *(f"share/millpond/mpi/{path.name}" for path in (ROOT / "preload/mpi").iterdir()),
    }
    assert pkg_config(staged, "--cflags") == ["-I/opt/pond/include"]
    assert millpond.__version__ in output_of(staged / "bin/millpond", "--version")


def test_paths_stay_text(spawn, tmp_path):
    name = """it's a "pond" #1 [x] `touch ran`"""
    install(f"PREFIX=/{name}", f"DESTDIR={tmp_path}/{name}", "MPICC=no-such-mpicc")
    assert pkg_config(tmp_path / name / name, "--cflags") == [f"-I/{name}/include"]
    assert spawn([tmp_path / name / name / "bin/millpond", "--version"]).finish()
    assert not (ROOT / "ran").exists()


def test_a_prefix_may_begin_with_a_tilde_be_relative_or_be_empty(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    for given, meant in [("~/pond", "/home/someone/pond"), ("pond/", f"{ROOT}/pond"), ("", "")]:
        install(f"PREFIX={given}", f"DESTDIR={tmp_path}")
        assert f"prefix={meant}\n" in (tmp_path / f"./{meant}/lib/pkgconfig/millpond.pc").read_text()


def test_installing_again_removes_stale_sources_and_all_may_read(tmp_path):
    stale = tmp_path / "share/millpond/mpi/stale.c"
    stale.parent.mkdir(parents=True)
    stale.touch()
    output_of("make", "-C", ROOT, "--assume-old=c", "install", "MPICC=", f"PREFIX={tmp_path}", umask=0o077)
    assert not stale.exists()
    assert [path for path in tmp_path.rglob("*") if not path.stat().st_mode & 0o004] == []


def path_without(folder, *missing):
    """A PATH with all of the system's programs, but for those whose names hold one of these words."""
    folder.mkdir()
    for program in os.scandir("/usr/bin"):
        if not any(word in program.name for word in missing):
            (folder / program.name).symlink_to(program.path)
    return str(folder)


def make(*arguments, **variables):
    command = ["make", "-C", ROOT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_without_cargo_or_cmake_it_installs_what_is_built(tmp_path):
    path = path_without(tmp_path / "bin", "cargo", "cmake")
    variables = [f"PREFIX={tmp_path}/prefix", "MPICC="]
    refused = make("install", *variables, PATH=path, CARGO_TARGET_DIR=str(tmp_path / "empty"))
    assert refused.returncode and "nothing is built, and cargo is not on PATH" in refused.stderr
    assert not (tmp_path / "prefix").exists()
    assert make("install", *variables, PATH=path).returncode == 0
    assert millpond.__version__ in output_of(tmp_path / "prefix/bin/millpond", "--version")


@pytest.mark.parametrize("name", ["a;b", "a\\b"])
def test_a_prefix_that_cmake_would_misread_is_refused(tmp_path, name):
    refused = make("--assume-old=c", "install", f"PREFIX={tmp_path}/{name}")
    assert refused.returncode and f"cannot install in {tmp_path}/{name}" in refused.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("missing", "variables", "message"),
    [
        (["cmake"], [], "CMake 3.20 or later, which is not on PATH"),
        ([], ["CARGO=no-cargo"], "there is no program no-cargo; install Rust"),
        ([], ["CARGO=false"], "built with cargo, and none runs here"),
        (["cc", "clang"], [], "needs a C compiler, and there is none on PATH"),
        ([], ["FC=no-fortran"], "FC names no-fortran, which is not a Fortran compiler"),
    ],
)
def test_a_missing_tool_is_named(tmp_path, missing, variables, message):
    path = path_without(tmp_path / "bin", *missing)
    target = str(tmp_path / "target")
    refused = make("c", f"CARGO={shutil.which('cargo')}", *variables, PATH=path, CARGO_TARGET_DIR=target)
    assert refused.returncode and message in " ".join(refused.stderr.split())


def test_without_a_fortran_compiler_the_rest_is_still_configured(tmp_path):
    environment = os.environ | {"PATH": path_without(tmp_path / "bin", "fort", "f77", "f95", "flang")}
    command = [shutil.which("cmake"), "-S", ROOT, "-B", "build", f"-DMILLPOND_CARGO={shutil.which('cargo')}"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0 and "installed as source only" in result.stderr
    assert "libmillpond_fortran.a" not in (tmp_path / "build/cmake_install.cmake").read_text()
