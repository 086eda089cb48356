"""The wheel that the tests' own package was installed from."""

import re
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

import millpond
from c.fixtures import output_of
from support import ROOT

pytest_plugins = ["packages.users"]


@pytest.fixture
def wheel():
    (wheel,) = Path(sys.prefix, "wheel").glob("millpond-*.whl")
    return wheel


def test_the_wheel_has_the_stubs_the_preload_libraries_and_the_mpi_layer(wheel):
    assert wheel.name.startswith(f"millpond-{millpond.__version__}-cp310-abi3-")
    names = ["py.typed", "_native.pyi", "_native.abi3.so", "libmillpond_posix.so", "libmillpond_rank.so"]
    names += [f"mpi/{source.name}" for source in (ROOT / "preload/mpi").iterdir()]
    with ZipFile(wheel) as archive:
        assert {f"millpond/{name}" for name in names} - set(archive.namelist()) == set()
        assert not [name for name in archive.namelist() if name.endswith(".pyc")]


def test_a_user_runs_the_main_job_from_the_wheel(user, wheel):
    (user.home / wheel.name).write_bytes(wheel.read_bytes())
    user.give(user.home)
    # With the system's NumPy and pip, it needs no network.
    script = """
        python3 -m venv --system-site-packages --without-pip venv
        venv/bin/python -m pip install --no-index --no-compile millpond-*.whl
    """
    user.run(script, offline=True)
    user.run_python_job(user.home / "venv")


def test_the_stub_declares_the_names_of_the_native_module():
    stub = Path(millpond.__file__).with_name("_native.pyi").read_text()
    declared = set(re.findall(r"^(?:class |def )?(\w+)[:(]", stub, re.MULTILINE))
    assert {name for name in vars(millpond._native) if not name.startswith("_")} - declared == set()


def test_a_users_type_checker_sees_the_types():
    Path("job.py").write_text("import millpond\nreveal_type(millpond.open('out').stream('s').steps())\n")
    assert re.search(
        r"list\[(builtins\.)?int\]", output_of(sys.executable, "-m", "mypy", "--strict", "job.py")
    )
