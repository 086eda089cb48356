"""A buffer or a directory with no room: writers slow down or get a clear error, and nothing is lost."""

from dataclasses import dataclass
from pathlib import Path

import pytest

import millpond
from mishaps import MIB, OWN_MOUNTS, UNPRIVILEGED, checked, commit, content, status, whole_steps
from support import cli

pytest_plugins = ["puppets"]


def overflow_files():
    return list(Path("out/.millpond/staging").glob("overflow-*/*"))


def test_one_rank_runs_far_ahead_in_a_small_buffer(puppet, memory_dir):
    fast, slow = (puppet().open(group="job", rank=rank, size=2, memory="4M") for rank in range(2))
    fast("for n in range(60): w = vote(s, n, MIB)")
    assert fast("s.steps()") == []
    assert sum(path.stat().st_blocks * 512 for path in memory_dir.rglob("*")) <= 4 * MIB
    slow("for n in range(60): w = vote(s, n, MIB)")
    for rank in slow, fast:
        rank("store.close()")
    assert whole_steps() == list(range(60))
    assert overflow_files() == list(memory_dir.iterdir()) == []


def test_one_rank_runs_thousands_of_small_steps_ahead(puppet):
    options = {"group": "job", "size": 2, "memory": "2M", "stream": {"keep": 2}}
    fast, slow = (puppet().open(rank=rank, **options) for rank in range(2))
    fast("for n in range(3000): vote(s, n, 64)")
    for rank, first in (fast, 3000), (slow, 0):
        rank.begin(f"for n in range({first}, 6000): vote(s, n, 64)\nstore.close()")
    fast.result(), slow.result()
    assert whole_steps() == [5998, 5999]


@pytest.mark.parametrize("copy", [True, False])
def test_a_step_larger_than_the_buffer_overflows(memory_dir, copy):
    with millpond.open("out", memory="4M") as store:
        stream = store.stream("s", keep=2)
        for number in range(3):
            with stream.write(number) as w:
                w.put("x", content(number, 30 * MIB), copy=copy)
            w.wait()
            assert checked(stream[number]) == number
    assert whole_steps() == [1, 2]
    assert overflow_files() == list(memory_dir.iterdir()) == []


def test_an_overflowed_step_survives_a_kill(puppet):
    writer = puppet().open(stream={"drain": "lazy"}, memory="4M")
    writer("commit(s, 0, size=30 * MIB)")
    writer.kill()
    assert overflow_files() and status()["undrained_bytes"] == 30 * MIB
    cli("drain", "out")
    assert whole_steps() == [0] and overflow_files() == []


def test_a_full_buffer_is_an_error_after_timeout_and_works_again_with_room(puppet):
    writer = puppet().open(memory="4M", timeout=1)
    writer("commit(s, 0); w = s.write(1)")
    hog = puppet().open()
    hog("w = store.stream('hog').write(0); held = w.reserve('x', 'uint8', 3 * MIB)")
    with pytest.raises(millpond.Full, match=r"buffer of .* is full.*reserve"):
        writer("w.reserve('x', 'uint8', 2 * MIB)")
    hog("w.abort(); del w, held; store.close()")
    writer("w.abort(); commit(s, 1, size=2 * MIB); store.close()")
    assert whole_steps() == [0, 1]


def test_what_can_never_fit_fails_at_once():
    # `timeout` stays at ten minutes, which is longer than a test may take.
    with millpond.open("out", memory="4M") as store:
        stream = store.stream("s")
        commit(stream, 0)
        with pytest.raises(millpond.Full, match=r"never fit.*memory"), stream.write(1) as w:
            w.reserve("x", "uint8", 5 * MIB)
        with pytest.raises(millpond.Full, match=r"never fit.*memory"), stream.write(1) as w:
            held = [w.reserve(name, "uint8", 2 * MIB) for name in "abc"]
        held = w = None
        commit(stream, 1)
    assert whole_steps() == [0, 1] and held is None


def test_a_buffer_larger_than_the_machine_is_refused(memory_dir):
    with pytest.raises(millpond.Full, match=r"does not fit.*memory"):
        millpond.open("out", memory="900T")
    assert list(memory_dir.iterdir()) == []


@dataclass
class Obstacle:
    prefix: list
    prepare: str
    block: str
    mend: str
    error: type
    cause: str


FULL = Obstacle(
    OWN_MOUNTS,
    "mkdir out && mount -t tmpfs -o size=48m none out",
    "cat /dev/zero >out/filler 2>/dev/null; true",
    "rm out/filler",
    millpond.Full,
    "No space left",
)
UNWRITABLE = Obstacle(
    UNPRIVILEGED,
    "mkdir out",
    "find out -ignore_readdir_race -type d -exec chmod a-w {} +",
    "find out -ignore_readdir_race -type d -exec chmod u+w {} +",
    millpond.Denied,
    "Permission denied",
)


@pytest.fixture(params=[FULL, UNWRITABLE], ids=["full", "unwritable"])
def obstacle(request):
    return request.param


@pytest.fixture
def writer(puppet, obstacle):
    """It has drained step 0 with keep=2, and now the directory takes no more."""
    writer = puppet(*obstacle.prefix)
    writer(f"sh({obstacle.prepare!r})")
    writer.open(stream={"keep": 2}, memory="8M", timeout=3)
    writer(f"commit(s, 0, size=MIB); store.drain(); sh({obstacle.block!r})")
    return writer


def fail_to_drain(writer, obstacle, number):
    with pytest.raises(obstacle.error, match=f"out.*{obstacle.cause}.*stays in the buffer"):
        writer(f"commit(s, {number}, size=MIB, until='drained')")


def test_a_failed_drain_is_retried_in_the_background(writer, obstacle):
    fail_to_drain(writer, obstacle, 1)
    # It has been reported, so the program may go on. The directory keeps the step that these displace.
    writer("commit(s, 2, 3, size=MIB)")
    assert writer("whole_steps(), drained_steps('out', 's')") == ([2, 3], [0])
    assert obstacle.cause in writer("status()['servers'][0]['drain_error']")

    writer(f"sh({obstacle.mend!r}); wait_for(lambda: drained_steps('out', 's') == [2, 3])")
    assert writer("store.close(); whole_steps()") == [2, 3]


def test_a_failed_drain_reaches_a_writer_that_never_waits(writer, obstacle):
    with pytest.raises(obstacle.error, match=obstacle.cause):
        writer("for n in range(1, 10**6): vote(s, n)")


def test_a_failed_close_keeps_the_buffer_for_millpond_drain(writer, obstacle, memory_dir):
    with pytest.raises(obstacle.error, match=f"{obstacle.cause}.*millpond drain"):
        writer("vote(s, 1, MIB); store.close()")
    assert writer("status()['undrained_bytes'], whole_steps()") == (MIB, [0])
    refused = writer("cli('drain', 'out', check=False)")
    assert refused.returncode == 1 and obstacle.cause in refused.stderr

    writer(f"sh({obstacle.mend!r}); cli('drain', 'out')")
    assert writer("whole_steps(), drained_steps('out', 's')") == ([0, 1], [0, 1])
    assert list(memory_dir.iterdir()) == []


def test_with_the_buffer_full_too_the_writer_hears_why(writer, obstacle):
    fail_to_drain(writer, obstacle, 1)
    writer("all = store.stream('all')")
    with pytest.raises(millpond.Full, match=f"buffer .* is full.*{obstacle.cause}"):
        writer("for n in range(20): commit(all, n, size=MIB)")
    committed = writer("list(range(n))")
    assert len(committed) >= 3 and writer("whole_steps(stream='all')") == committed

    writer(f"sh({obstacle.mend!r}); commit(all, n, size=MIB); store.close()")
    assert writer("whole_steps(), whole_steps(stream='all')") == ([0, 1], [*committed, len(committed)])


def test_a_step_that_can_neither_fit_nor_overflow_says_so(writer, obstacle):
    with pytest.raises(millpond.Full, match=f"never fit.*({obstacle.cause}|0 B free in the directory)"):
        writer("commit(s, 1, size=20 * MIB)")
    assert writer(f"sh({obstacle.mend!r}); commit(s, 1); store.close(); whole_steps()") == [0, 1]
