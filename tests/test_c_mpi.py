"""The C library under mpirun, killed and resumed at other rank counts."""

from pathlib import Path

import numpy as np
import pytest

import millpond
from c.fixtures import kill_after_step
from support import ROOT

pytest_plugins = ["c.fixtures"]


@pytest.fixture
def start(build, mpirun):
    return lambda count, scenario: mpirun(count, build("ranks.c", compiler="mpicc"), scenario)


def killed(job):
    job.finish(status=128 + 9)
    job.kill()


def test_a_grid_with_halos_resumes_at_any_rank_count(start, out):
    counts = [4, 3, 7, 1, 6]
    for count in counts:
        killed(start(count, "grid"))
    assert not (out / "s/4").exists()
    with millpond.open(out) as store:
        step = store.stream("s").resume()
        assert step.number == len(counts) - 1
        np.testing.assert_array_equal(step["T"][...], 5000 + np.arange(180.0).reshape(5, 4, 9), strict=True)


@pytest.mark.parametrize(("before", "after"), [(3, 3), (3, 2), (3, 1), (1, 7)])
def test_particles_resume_with_their_own_rows_or_an_even_share(start, before, after):
    killed(start(before, "particles"))
    killed(start(after, "particles"))
    written = [[100 * rank + i for i in range((rank * 3 + 4) % 7)] for rank in range(before)]
    resumed = [[int(word) for word in Path(f"ids.{rank}").read_text().split()] for rank in range(after)]
    if before == after:
        assert resumed == written
    else:
        assert [i for ids in resumed for i in ids] == [i for ids in written for i in ids]
        assert max(map(len, resumed)) - min(map(len, resumed)) <= 1


@pytest.mark.parametrize(
    "scenario",
    ["a_failed_checkpoint_aborts_everywhere", "close_reports_a_late_failure", "open_fails_everywhere"],
)
def test_failure(start, scenario):
    start(3, scenario).finish()


def test_two_communicators_make_two_groups(start, out):
    start(5, "two_communicators").finish()
    with millpond.open(out, mode="r") as store:
        assert store.stream("even")[0]["ranks"][...].tolist() == [0, 2, 4]
        assert store.stream("odd")[0]["ranks"][...].tolist() == [1, 3]


def heat_after(steps):
    plate = np.zeros((130, 130))
    plate[1:-1, 0] = 100
    for _ in range(steps):
        plate[1:-1, 1:-1] = (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4
    return plate[1:-1, 1:-1]


def test_the_heat_example_survives_a_kill(build, mpirun, out):
    heat = build(ROOT / "examples/c/heat.c", compiler="mpicc")
    kill_after_step(mpirun(4, heat, out, 10**9), out, "heat", 300)
    # A run to step 0 only resumes.
    saved = int(mpirun(2, heat, out, 0).finish().removeprefix("resumed from step "))
    assert saved >= 300
    assert mpirun(3, heat, out, saved + 250).finish() == f"resumed from step {saved}\n"
    with millpond.open(out, mode="r") as store:
        assert store.stream("heat")[saved + 250]["T"][...].tobytes() == heat_after(saved + 250).tobytes()
