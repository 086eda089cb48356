"""The Python package as such: its errors, its command, its stub and its optional parts."""

import pickle
import signal
import sys
from importlib import metadata, resources

import ml_dtypes
import numpy as np
import pytest

import millpond
from samples import write_step
from support import cli, wait_for

BUILT_INS = {"NotFound": KeyError, "Timeout": TimeoutError, "Invalid": ValueError}
OTHERS = ["Aborted", "Conflict", "Exists", "Full", "Corrupt", "Unavailable", "WriterLost", "Denied"]


@pytest.mark.parametrize("name", [*BUILT_INS, *OTHERS])
def test_errors(name):
    error = getattr(millpond, name)('no "x"')
    assert isinstance(error, millpond.Error)
    assert isinstance(error, BUILT_INS.get(name, Exception))
    assert error.step is None
    error.step = 7
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.step) == (type(error), 'no "x"', 7)


def test_every_public_name_exists():
    assert all(getattr(millpond, name) for name in millpond.__all__)
    assert not hasattr(millpond, "opne")
    assert millpond.__version__ == metadata.version("millpond")
    assert (resources.files(millpond) / "py.typed").is_file()


def test_the_command_does_not_import_numpy(spawn):
    for command in (["millpond"], [sys.executable, "-m", "millpond"]):
        process = spawn([*command, "--version"], env={"PYTHONPROFILEIMPORTTIME": 1})
        assert millpond.__version__ in process.finish()
        assert "millpond._native" in process.stderr
        assert "numpy" not in process.stderr


def test_the_command_passes_on_status_and_default_signals(out):
    assert cli("run", out, "--", "sh", "-c", "exit 7", check=False).returncode == 7
    ignored = int(cli("run", out, "--", "grep", "SigIgn", "/proc/self/status").stdout.split()[1], 16)
    assert [number for number in (signal.SIGPIPE, signal.SIGXFSZ) if ignored >> (number - 1) & 1] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_commands_server_cleanly(spawn, out, memory_dir, number):
    millpond.open(out).close()
    process = spawn(["millpond", "serve", out], preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    wait_for(lambda: millpond.open(out, mode="r").live)
    with millpond.open(out) as store:
        write_step(store.stream("s", drain="lazy"), 0)
    process.send_signal(number)
    process.wait()
    assert "Traceback" not in process.stderr
    assert (out / "s/0/zarr.json").exists()
    assert list(memory_dir.iterdir()) == []


def test_without_ml_dtypes_bfloat16_appears_as_its_bits(store, python):
    write_step(store.stream("s"), 0, a=np.array([1, -2], ml_dtypes.bfloat16))
    code = """
        import sys
        sys.modules["ml_dtypes"] = None
        import millpond
        with millpond.open("out") as store, store.stream("s").write(1) as w:
            bits = store.stream("s")[0]["a"][:]
            print(bits.dtype, bits.tolist())
            w.reserve("a", "bfloat16", 2)[:] = bits
    """
    process = python(code)
    assert process.finish() == f"uint16 {[0x3F80, 0xC000]}\n"
    assert "ml_dtypes is not installed" in process.stderr
    assert store.stream("s")[1]["a"][:].tolist() == [1, -2]
