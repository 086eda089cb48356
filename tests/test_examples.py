"""The Python examples check their own results; these run them and check what they leave."""

import sys
from pathlib import Path

import matplotlib.image
import pytest

import millpond
from samples import assert_same
from support import ROOT


@pytest.mark.timeout(300)
def test_the_heat_demo(spawn, memory_dir):
    printed = spawn([sys.executable, ROOT / "examples/heat/demo.py", "demo"]).finish()
    for words in ("SIGKILL", "only in the buffer", "bit for bit", "plain file"):
        assert words in printed
    resumed, undisturbed = (
        millpond.open(Path("demo", name), mode="r").stream("heat").latest()
        for name in ("interrupted", "undisturbed")
    )
    assert (resumed.ranks, undisturbed.ranks) == (3, 4)
    assert resumed["T"][...].std() > 0
    assert_same(resumed["T"], undisturbed["T"])
    assert matplotlib.image.imread("demo/heat.png").std() > 0
    assert list(memory_dir.iterdir()) == []


@pytest.mark.timeout(600)
def test_a_real_models_weights(spawn, out):
    printed = spawn([sys.executable, ROOT / "examples/weights/weights.py", out]).finish()
    assert "equal from the buffer" in printed
    assert "equal from the directory" in printed
    step = millpond.open(out, mode="r").stream("weights").latest()
    assert step.attrs["model"] == "distilbert/distilgpt2"
    assert step["transformer.wte.weight"].shape == (50257, 768)
