"""PyTorch, in the environment that `make pytorch` installs."""

import re
import textwrap
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import millpond
from manual import blocks
from support import MAP_ROOT, ROOT, drained_steps, wait_for

PYTHON = ROOT / "build/pytorch/bin/python"
pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def torch_python(spawn):
    """torch_python(*args) starts that Python. It has only loopback, and killing it kills all its children."""
    assert PYTHON.exists(), "run `make pytorch` first"
    # torchrun listens on every interface, and puts its workers in sessions of their own.
    unshare = ["unshare", *MAP_ROOT, "--net", "--pid", "--kill-child", "--mount-proc"]
    prefix = [*unshare, "sh", "-c", 'ip link set lo up && "$@"', "sh", PYTHON]
    return lambda *args: spawn([*prefix, *args], env={"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"})


@pytest.fixture
def torchrun(torch_python):
    return lambda size, *args: torch_python("-m", "torch.distributed.run", "--nproc-per-node", size, *args)


def test_checks_that_need_pytorch(torch_python, tmp_path):
    """They share one interpreter, since importing PyTorch takes longer than most of them."""
    checks = ROOT / "tests/pytorch"
    torch_python("-m", "pytest", "-c", checks / "pytest.ini", "--basetemp", tmp_path / "tmp", checks).finish()


def test_importing_millpond_imports_neither_torch_nor_xarray(torch_python, python):
    code = """
        import sys, millpond
        with millpond.open("out") as store, store.stream("s").write(len(store.stream("s"))) as w:
            w.put("a", [1])
        assert not {"torch", "xarray"} & set(sys.modules)
    """
    torch_python("-c", textwrap.dedent(code)).finish()
    python(code).finish()


def test_a_model_is_killed_on_two_processes_and_resumes_on_three(torchrun, out):
    train = [ROOT / "examples/training/train.py", out, "--every", 4, "--width", 64]
    first = torchrun(2, *train)
    wait_for(lambda: "step 16," in first.stdout or not first.running(), "four checkpoints", timeout=300)
    assert first.running(), first.stderr
    first.kill()
    lines = re.findall(r"step (\d+), loss (\S+): (model \w+, optimizer \w+, schedule \w+)\n", first.stdout)
    saved = {int(step): fingerprints for step, _, fingerprints in lines}
    assert len(set(saved.values())) == len(saved)

    end = max(saved) + 8
    printed = torchrun(3, *train, "--steps", end).finish()
    step, fingerprints = re.search(r"resumed step (\d+) of 2 on 3: (.*)", printed).groups()
    assert fingerprints == saved[int(step)]
    assert drained_steps(out, "checkpoints") == [end - 4, end]

    last = millpond.open(out, mode="r").stream("checkpoints")[end]
    assert last.attrs["loss"] < float(lines[0][1]) - 0.5
    assert [block.shape for block in last["model.bytes.weight"].blocks] == [(86, 64), (86, 64), (84, 64)]
    drained = zarr.open_group(out / f"checkpoints/{end}", mode="r")
    assert np.array_equal(drained["model.bytes.weight"][...], last["model.bytes.weight"][...])
    history = xr.open_dataset(out, engine="millpond", group="checkpoints")
    assert history["optimizer.state.bytes.weight.step"].values.tolist() == [end - 4, end]


def test_the_pages_snippets_run(torchrun):
    Path("page.py").write_text("\n".join(blocks("docs/pytorch.md", "python")))
    torchrun(2, "page.py").finish()
    assert drained_steps("out", "checkpoints") == [11, 12]


def test_the_benchmark_runs(torch_python):
    small = ["--rounds", 1, "--layers", 1, "--width", 32]
    printed = torch_python(ROOT / "bench/run.py", "torch", "--disk", "disk", *small).finish()
    assert "of 2 measured targets met" in printed
    assert list(Path("disk").iterdir()) == []
