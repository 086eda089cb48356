"""What `make install` puts in a prefix, and that the header tells the truth about the library."""

import re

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


@pytest.mark.usefixtures("prefix")
def test_destdir_stages_an_install_for_another_prefix(tmp_path):
    install("PREFIX=/opt/pond", f"DESTDIR={tmp_path}/stage")
    staged = tmp_path / "stage/opt/pond"
    assert {str(path.relative_to(staged)) for path in (tmp_path / "stage").rglob("*") if path.is_file()} == {
        "bin/millpond",
        "include/millpond.h",
        "include/millpond_mpi.h",
        "lib/libmillpond.so",
        "lib/libmillpond.so.0",
        f"lib/libmillpond.so.{millpond.__version__}",
        "lib/libmillpond_posix.so",
        "lib/libmillpond_rank.so",
        "lib/pkgconfig/millpond.pc",
        *(f"share/millpond/fortran/{path.name}" for path in (ROOT / "bindings/fortran").iterdir()),
        *(f"share/millpond/mpi/{path.name}" for path in (ROOT / "preload/mpi").iterdir()),
    }
    assert pkg_config(staged, "--cflags") == ["-I/opt/pond/include"]
    assert millpond.__version__ in output_of(staged / "bin/millpond", "--version")
