"""`forward` and `receive` while either of them, or the link, fails."""

import random
import shutil
import socket
import time
from pathlib import Path

import pytest

import millpond
from mishaps import MIB, commit, whole_steps
from sites import port_of
from support import cli, drained_steps, wait_for

pytest_plugins = ["puppets", "sites"]


def through(sites, relay, path="in"):
    return f"{sites.key(path)}@127.0.0.1:{relay.port}"


@pytest.mark.parametrize("seed", range(2))
def test_every_step_arrives_once_while_sender_receiver_and_link_are_killed(sites, relay, puppet, seed):
    """With an odd seed it is the receiver that dials."""
    chance, kills = random.Random(seed), ["forward", "receive", "link"] * 5
    dialler = "receive" if seed % 2 else "forward"

    def start(verb):
        path, flag, other = ("out", "--to", "in") if verb == "forward" else ("in", "--from", "out")
        site = (
            [through(sites, relay, other)] if verb == dialler else [sites.key(other), "--accept=127.0.0.1:0"]
        )
        process = sites.start(verb, path, *(["s"] if verb == "forward" else []), flag, *site)
        relay.target = relay.target if verb == dialler else port_of(process)
        return process

    writer, reader = puppet().open(stream={"keep": 2}, memory="64M"), puppet()
    ends = {verb: start(verb) for verb in ("receive", "forward")}
    wait_for(lambda: "linked with" in ends["forward"].stderr)
    # It takes away each step that arrives, so only the store's own record can keep one from coming again.
    reader.open("in").begin(
        """
        import time
        taken = []
        while True:
            try:
                with store.transaction() as tx:
                    if (step := tx.claim(s, until="finish")) is None:
                        break
                    number = checked(step)
                    tx.remove(step)
                tx.wait()
                taken.append(number)
            except millpond.WriterLost:
                time.sleep(0.02)
        taken
        """
    )
    writer.begin(
        f"""
        import time
        count = 0
        while not Path("enough").exists():
            commit(s, count, size=[64, {MIB}, {7 * MIB}][count % 3])
            count += 1
            time.sleep(0.08)
        s.finish()
        count
        """
    )
    for victim in chance.sample(kills, len(kills)):
        passed = relay.bytes + chance.randrange(8 * MIB)
        wait_for(lambda passed=passed: relay.bytes >= passed, "steps to flow")
        time.sleep(chance.random() / 50)
        if victim == "link":
            relay.cut()
        else:
            assert ends[victim].running(), ends[victim].stderr
            ends[victim].kill()
            ends[victim] = start(victim)
    Path("enough").touch()
    count = writer.result()
    ends["forward"].finish()
    assert reader.result() == list(range(count)) and count > len(kills)


def test_a_step_goes_on_where_the_link_broke(sites, relay, store):
    commit(store.stream("s"), 0, size=160 * MIB)
    store.close()
    relay.target, relay.break_at = sites.receive().port, 120 * MIB
    sender = sites.forward(through(sites, relay), "s", "--connections=1")
    sender.finish()
    assert sender.stderr.count("linked with") == 2
    assert relay.bytes < 200 * MIB and whole_steps("in") == [0]


def test_a_link_that_falls_silent_is_replaced(sites, relay, store):
    relay.target = sites.receive("in", "--failure-timeout=2s").port
    sender = sites.forward(through(sites, relay), "s", "--failure-timeout=2s")
    commit(store.stream("s"), 0)
    wait_for(lambda: drained_steps("in", "s") == [0])
    relay.mute = True
    commit(store.stream("s"), 1)
    wait_for(lambda: "fallen silent" in sender.stderr)
    relay.mute = False
    store.close()
    sender.finish()
    assert whole_steps("in") == [0, 1]


def test_a_receiver_that_lost_its_node_gets_the_undrained_steps_again(sites, store, tmp_path):
    s = store.stream("s")
    receiver = sites.receive("in", "--drain=lazy", f"--memory-dir={tmp_path}/node")
    sender = sites.forward(receiver.site)
    arrived = millpond.open("in", mode="r").stream("s").steps
    commit(s, 0)
    wait_for(lambda: arrived() == [0])
    cli("drain", "in")
    commit(s, 1, 2)
    wait_for(lambda: arrived() == [0, 1, 2])
    # This reaches the directory ahead of the steps.
    with millpond.open("in") as there:
        there.stream("s", priority=7)
    wait_for(
        lambda: any(
            '"priority":7' in path.read_text() for path in tmp_path.glob("in/.millpond/journal/[0-9]*")
        )
    )
    for process in (receiver, sender):
        process.kill()
    shutil.rmtree(tmp_path / "node")
    assert arrived() == [0]
    store.close()
    sites.forward(sites.receive().site).finish()
    assert whole_steps("in") == [0, 1, 2]


def test_an_absent_receiver_is_named_and_waited_for(sites):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        sender = sites.forward(f"{sites.key('in')}@{address}")
        wait_for(lambda: f"tried {address}: Connection refused" in sender.stderr)
        assert sender.running()
