"""Each server's log file."""

import os
import re
from datetime import datetime, timezone
from pathlib import Path

import pytest

import millpond
from mishaps import MIB, commit, status, together, whole_steps
from support import cli, wait_for

pytest_plugins = ["puppets", "clusters"]

LOGS = Path("out/.millpond/logs")
LINE = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3})Z (info|warning) \S.*")


def log_of(node):
    return LOGS / f"{os.geteuid()}-{node}-0.log"


def await_lines(log, *patterns):
    """Until the log has lines that match these, in this order."""
    wait_for(
        lambda: log.exists() and re.search("(?s:.*)".join(patterns), log.read_text()), f"{patterns} in {log}"
    )


def write_a_step(number=0, **settings):
    with millpond.open("out", **{"node": "n0", **settings}) as store:
        commit(store.stream("s"), number)


def test_the_logs_tell_a_clusters_story(cluster):
    began = datetime.now(timezone.utc).timestamp()
    cluster.start(3)
    assert Path(cluster.status(1)["log"]).samefile(wait_for(lambda: log_of("n1").exists() and log_of("n1")))
    assert f"log        {log_of('n1').resolve()}\n" in cli("status", "out").stdout
    await_lines(log_of("n0"), "starts as process", "has made the buffer", "is the root", "node n2 has joined")
    await_lines(log_of("n1"), "listens on 127.0.0.1", "has joined", "follows the root")

    together(cluster.writers([1]), r"s.write(0).abort('not\nnow'); commit(s, 1); store.close()")
    await_lines(log_of("n0"), r'warning step 0 of "s" aborted.*not\\nnow')
    cluster.lose(0)
    root = log_of(f"n{cluster.root()}")
    await_lines(root, "has lost its root", "is the root in epoch 2", "node n0 is taken for dead")
    cli("down", "out")
    texts = [log_of(node).read_text() for node in ("n0", "n1", "n2")]
    assert [" stops" in text.splitlines()[-1] for text in texts] == [False, True, True]
    for line in "".join(texts).splitlines():
        time = datetime.fromisoformat(LINE.fullmatch(line)[1] + "+00:00").timestamp()
        assert began - 1 <= time <= datetime.now(timezone.utc).timestamp()


def test_spill_a_failing_drain_and_a_takeover_are_logged(puppet):
    writer = puppet().open(stream={"drain": "lazy"}, node="n0", memory="4M", spill="64M")
    writer(f"commit(s, *range(8), size={MIB})")
    await_lines(log_of("n0"), "starts embedded in process", r"memory is short: [\d.]+ MiB spilled")
    assert writer.stderr == ""
    writer("t = store.stream('t', drain='lazy'); store.drain(); commit(t, 0); obstruct('t')")
    assert cli("drain", "out", "--node=n0", check=False).returncode == 1
    await_lines(log_of("n0"), "warning the drain failed")
    writer("unobstruct('t')")
    cli("drain", "out", "--node=n0")
    await_lines(log_of("n0"), "a drain has succeeded again")
    writer.kill()
    cli("drain", "out", "--node=n0")
    await_lines(log_of("n0"), "has taken over the buffer", "everything has drained")


def test_a_server_that_cannot_start_says_why():
    assert cli("up", "out", "--node=n0", "--memory=900T", check=False).returncode == 1
    assert re.search("warning cannot start: .* does not fit", log_of("n0").read_text())


def test_logs_are_bounded_in_size_and_in_number():
    write_a_step()
    log, older = log_of("n0"), Path(f"{log_of('n0')}.1")
    older.write_text("oldest\n")
    log.write_text("x" * (MIB - 1) + "\n")
    for number in range(100):
        log_of(f"former{number}").touch()
        os.utime(log_of(f"former{number}"), (number, number))
    with millpond.open("out", node="n0") as store:
        commit(store.stream("s"), 1)
        wait_for(lambda: len(list(LOGS.iterdir())) == 66, "old logs to go")
    assert older.stat().st_size == MIB and log.stat().st_size < 10_000
    assert set(LOGS.iterdir()) == {log, older, *(log_of(f"former{number}") for number in range(36, 100))}


@pytest.mark.parametrize(
    "obstacle",
    [os.mkfifo, os.mkdir, lambda log: log.symlink_to("../../mine")],
    ids=["hangs", "fails", "link"],
)
def test_a_log_that_cannot_be_written_costs_nothing_else(puppet, obstacle):
    write_a_step()
    log_of("n0").unlink()
    obstacle(log_of("n0"))
    writer = puppet().open(node="n0")
    writer("commit(s, 1, 2, until='drained')")
    assert status()["servers"][0]["state"] == "up"
    writer("store.close()")
    writer.exit()
    assert (whole_steps(), writer.stderr, Path("out/mine").exists()) == ([0, 1, 2], "", False)


def test_a_nodes_name_stays_in_the_folder():
    for number, node in enumerate(["../../x", "../..x", "n" * 255]):
        write_a_step(number, node=node)
    assert len(list(LOGS.iterdir())) == 3 and sorted(os.listdir("out")) == [".millpond", "s", "zarr.json"]
