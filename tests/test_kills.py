"""SIGKILL at seeded random moments loses no committed step and tears none.

For a longer soak: KILL_SEED=7 KILL_ROUNDS=2000 pytest -s tests/test_kills.py
The seed fixes the choices and the delays. The scheduler adds chance of its own.
"""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import zarr

import millpond
from mishaps import host_pid, thread_states
from programs import checkpointer
from support import DEADLINE_SECONDS, cli, wait_for

SEED = int(os.environ.get("KILL_SEED", 0))
ROUNDS = int(os.environ.get("KILL_ROUNDS", 200))
# Of each 200 kills, at least this many must be seen to fall so.
QUOTAS = {
    "host": 80,
    "drain": 30,
    "start-up": 15,
    "takeover": 10,
    "close": 10,
    "one": 30,
    "several": 15,
    "all": 30,
}

pytestmark = pytest.mark.timeout(5 * ROUNDS + 120)


def watch(condition, what):
    """Like wait_for, but quick enough to catch a phase that lasts milliseconds."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"waited {DEADLINE_SECONDS} s for {what}"
        time.sleep(0.0005)


def freeze(ranks):
    for rank in ranks:
        os.kill(rank.pid, signal.SIGSTOP)
    watch(lambda: all(thread_states(rank.pid) <= set("TZ") for rank in ranks), "the victims to stop")


class Rank:
    def __init__(self, ask, events, **plan):
        events.touch()
        self._ask, self._events = ask, events
        self.plan = plan
        self.pid = ask("fork", {"events": str(events), **plan})

    def saw(self, wanted):
        """The values of its events of one kind so far."""
        events = [json.loads(line) for line in self._events.read_text().split("\n")[:-1]]
        failures = [value for event, value in events if event == "failed"]
        assert not failures, f"{self.plan} failed:\n{failures[0]}"
        return [value for event, value in events if event == wanted]

    def has_ended(self):
        return thread_states(self.pid) == {"Z"}

    def reaches(self, event):
        """Before anything is killed, nothing may go wrong."""
        assert not self.saw("aborted")
        ended = self.has_ended()
        assert self.saw(event) or not ended, f"{self.plan} ended with status {self.reap()}"
        return self.saw(event)

    def reap(self):
        wait_for(self.has_ended, f"{self.plan} to end")
        return self._ask("reap", self.pid)


@pytest.fixture
def fork(spawn, tmp_path_factory):
    """fork(**plan) starts a Rank; see checkpointer.simulate."""
    logs, serials = tmp_path_factory.mktemp("events"), itertools.count()
    reading, writing = os.pipe()
    argv = [sys.executable, checkpointer.__file__, writing]
    parent = spawn(argv, stdin=subprocess.PIPE, pass_fds=[writing], text=True)
    os.close(writing)

    def ask(*request):
        print(json.dumps(request), file=parent.popen.stdin, flush=True)
        return int(answers.readline())

    with open(reading) as answers, parent.popen.stdin:
        yield lambda **plan: Rank(ask, logs / str(next(serials)), **plan)
    # Nothing is damaged or lost here, so there is nothing to warn of but a step that a kill aborted.
    assert [line for line in parent.stderr.splitlines() if "aborted" not in line] == []


def is_draining():
    """Whether a server has a step in its staging folder."""
    with contextlib.suppress(FileNotFoundError):
        return any(Path("out/.millpond/staging").glob("*/[0-9]*/**/field"))


class Ledger:
    """What the ranks have seen of one stream, and so what must be there."""

    def __init__(self, stream):
        self.stream = stream
        self.committed, self.author, self.drained = -1, None, -1

    def check_run(self, ranks):
        """Call this with each run in turn, once it has ended."""
        resumed = {tuple(found) for rank in ranks for found in rank.saw("resumed")}
        assert len(resumed) <= 1, "the ranks resumed different steps"
        for number, author in resumed:
            assert number >= self.committed, "a committed step is lost"
            assert number > self.committed or author == self.author, "a committed step was replaced"
            self.committed, self.author = number, author
        for rank in ranks:
            for number in rank.saw("committed"):
                if number > self.committed:
                    self.committed, self.author = number, rank.plan["run"]

    def check_directory(self):
        """With no server running, Millpond and plain Zarr find only whole steps, and never an older one."""
        numbers = {"zarr": self._through_zarr(self.stream), "millpond": self._through_millpond(self.stream)}
        for reader, found in numbers.items():
            assert max(found, default=-1) >= self.drained, f"{reader} finds only {found} in the directory"
        assert set(numbers["millpond"]) <= set(numbers["zarr"]) or is_draining()
        self.drained = max(numbers["zarr"], default=-1)
        self._through_zarr(f"{self.stream} probes")
        self._through_millpond(f"{self.stream} probes")
        return numbers["millpond"]

    @staticmethod
    def _through_zarr(stream):
        folders = [path for path in Path("out", stream).glob("*") if path.name != "zarr.json"]
        for folder in folders:
            group = zarr.open_group(folder, mode="r")
            checkpointer.check_whole(
                int(folder.name), group.attrs, lambda name, group=group: group[name][...]
            )
        return [int(folder.name) for folder in folders]

    @staticmethod
    def _through_millpond(name):
        if not Path("out/.millpond/format").exists():
            return []
        with millpond.open("out", mode="r") as store:
            assert not store.live
            if name not in store.streams():
                return []
            stream = store.stream(name)
            for number in stream.steps():
                checkpointer.check_step(stream[number])
            return stream.steps()


class Campaign:
    """Each run resumes from the one before at another size, and is killed."""

    def __init__(self, fork):
        self.fork = fork
        self.ledger = Ledger("heat")
        self.tally = Counter()
        self.start_up_seconds = 0.02

    def start(self, run, chance, **plan):
        size = chance.choice([1, 2, 3, 3, 4, 5])
        length = chance.choice([7, 10_000, 200_000, 300_000])
        # Two of the larger steps overflow the smaller buffer.
        opening = {"group": "job", "size": size, "run": run, "memory": chance.choice(["6M", "32M", None])}
        opening = {name: value for name, value in opening.items() if value is not None}
        plan = {"run": run, "stream": "heat", "length": length, **plan}
        return [self.fork(opening={**opening, "rank": rank}, **plan) for rank in range(size)]

    def play(self, run):
        chance = random.Random(f"{SEED} {run}")
        moment = chance.choice(["start-up", "writing", "drain", "takeover", "close"])
        print(f"seed {SEED}, run {run}: {moment}", file=sys.stderr)
        gate = Path(f"gate {run}")
        began = time.monotonic()
        ranks = self.start(run, chance, **({"steps": 4, "gate": str(gate)} if moment == "close" else {}))
        victims = chance.sample(ranks, chance.choice([1, chance.randint(1, len(ranks)), len(ranks)]))
        host = None

        if moment == "start-up":
            time.sleep(max(0, began + chance.random() * self.start_up_seconds - time.monotonic()))
        else:
            watch(lambda: all(rank.reaches("resumed") for rank in ranks), "the ranks to resume")
            self.start_up_seconds = time.monotonic() - began
            pid = host_pid()
            (host,) = (rank for rank in ranks if rank.pid == pid)
            if moment == "takeover":
                victims = [host]
            elif host not in victims and (moment != "writing" or chance.random() < 0.3):
                victims[0] = host
            if moment == "drain":
                watch(is_draining, "a drain")
            elif moment == "close":
                gate.touch()
                watch(lambda: host.reaches("closing"), "the host to close")
            time.sleep(chance.random() ** 2 * (0.05 if moment == "writing" else 0.02))
        assert not any(rank.saw("aborted") for rank in ranks)

        staging = list(Path("out/.millpond/staging").glob("[0-9]*"))
        struck = self.strike(victims, host)
        if struck:
            self.tally["kills"] += 1
            self.tally["one" if len(struck) == 1 else "all" if len(struck) == len(ranks) else "several"] += 1
        # A launcher kills the others soon after. Without one they must end by themselves, which they can
        # only if the dead had joined.
        if moment in ("start-up", "takeover") or chance.random() < 0.5:
            time.sleep(chance.random() ** 2 * 0.03)
            late = self.strike([rank for rank in ranks if rank not in victims], None)
            # A takeover ends by removing the staging folder of the host that died.
            self.tally["takeover"] += bool(late) and host in struck and any(map(Path.exists, staging))
        for rank in ranks:
            assert rank.reap() in (0, -signal.SIGKILL)
        self.ledger.check_run(ranks)
        self.ledger.check_directory()

    def strike(self, victims, host):
        """Kill those that still run. They are frozen first, to see what the kill falls in."""
        freeze(victims)
        struck = [rank for rank in victims if not rank.has_ended()]
        self.tally["host"] += host in struck
        self.tally["drain"] += host in struck and is_draining()
        self.tally["start-up"] += any(not rank.saw("resumed") for rank in struck)
        self.tally["close"] += any(rank.saw("closing") and not rank.saw("closed") for rank in struck)
        for rank in victims:
            os.kill(rank.pid, signal.SIGKILL)
        return struck

    def is_enough(self):
        quotas_met = all(self.tally[kind] >= least * ROUNDS // 200 for kind, least in QUOTAS.items())
        return self.tally["kills"] >= ROUNDS and quotas_met


def finish(fork, ledger, run):
    """One more run, which is left alone, finds the newest step and drains its own."""
    Path("gate").touch()
    rank = fork(run=run, stream=ledger.stream, length=10, opening={}, steps=1, gate="gate")
    assert rank.reap() == 0 and rank.saw("closed")
    ledger.check_run([rank])
    assert ledger.check_directory() == [ledger.committed]


def test_no_kill_loses_or_tears_a_step(fork, memory_dir):
    campaign = Campaign(fork)
    for run in range(1, 3 * ROUNDS):
        campaign.play(run)
        if campaign.is_enough():
            break
    print(f"seed {SEED}: {run} runs, {campaign.ledger.committed} steps, {dict(campaign.tally)}")
    assert campaign.is_enough(), f"too few kills fell where they should: {campaign.tally}"
    assert campaign.ledger.committed > ROUNDS

    finish(fork, campaign.ledger, run + 1)
    cli("verify", "out")
    assert list(memory_dir.iterdir()) == []
    assert [path for path in Path("out/.millpond/staging").rglob("*") if path.is_file()] == []
    assert not Path("out/.millpond/damaged").exists()


def wait_for_progress(ranks):
    for rank, count in [(rank, len(rank.saw("committed"))) for rank in ranks]:
        wait_for(lambda rank=rank, count=count: len(rank.reaches("committed")) > count + 4, "more commits")


def kill_all(ranks):
    # A rank that saw another die would end by itself.
    freeze(ranks)
    for rank in ranks:
        os.kill(rank.pid, signal.SIGKILL)
    assert [rank.reap() for rank in ranks] == [-signal.SIGKILL] * len(ranks)


def test_other_writers_go_on_through_every_takeover_without_an_error(fork, memory_dir):
    chance, runs = random.Random(SEED), itertools.count(1)
    ledgers = {name: Ledger(name) for name in "abc"}

    def start(stream):
        return fork(run=next(runs), stream=stream, length=100_000, opening={"memory": "6M"})

    writers = {name: start(name) for name in ledgers}
    for _ in range(ROUNDS // 8):
        wait_for_progress(writers.values())
        pid = host_pid()
        (name,) = (name for name, writer in writers.items() if writer.pid == pid)
        time.sleep(chance.random() * 0.02)
        kill_all([writers[name]])
        ledgers[name].check_run([writers[name]])
        writers[name] = start(name)
    wait_for_progress(writers.values())

    kill_all(writers.values())
    for name, ledger in ledgers.items():
        ledger.check_run([writers[name]])
        finish(fork, ledger, next(runs))
    assert list(memory_dir.iterdir()) == []


def test_a_group_goes_on_when_its_standalone_server_is_killed(fork, spawn):
    chance, ledger = random.Random(SEED), Ledger("heat")
    for run in range(1, ROUNDS // 20 + 1):
        server = spawn(["millpond", "serve", "out", "--memory", "6M"])
        server.wait_for_output("serving")
        opening = {"group": "job", "size": 3, "run": run}
        plan = {"run": run, "stream": "heat", "length": 200_000}
        ranks = [fork(opening={**opening, "rank": rank}, **plan) for rank in range(3)]
        wait_for_progress(ranks)
        assert host_pid() == server.pid
        time.sleep(chance.random() * 0.02)
        server.kill()
        wait_for_progress(ranks)
        assert host_pid() in [rank.pid for rank in ranks]
        kill_all(ranks)
        ledger.check_run(ranks)
        ledger.check_directory()
    finish(fork, ledger, run + 1)
