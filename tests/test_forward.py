"""`forward` and `receive`: what arrives, and who may send it."""

import json
import socket
from pathlib import Path

import numpy as np
import pytest

import millpond
from deals import group
from mishaps import MIB, checked, commit, content, together, whole_steps
from samples import ELEMENT_TYPES, assert_same, random_array
from sites import port_of, stop
from support import cli, drained_steps, wait_for

pytest_plugins = ["puppets", "sites"]


def write(*numbers, path="out", stream="s", size=MIB, **options):
    with millpond.open(path) as store:
        commit(store.stream(stream, **options), *numbers, size=size)


def assert_alike(copy, original, ranks):
    assert (copy.attrs, list(copy.keys()), copy.missing) == (
        original.attrs,
        list(original.keys()),
        original.missing,
    )
    for name, variable in original.items():
        assert_same(copy[name][...], variable[...])
        assert copy[name].dims == variable.dims
        for rank in ranks:
            assert_same(copy[name].of_rank(rank), variable.of_rank(rank))


def test_a_copy_is_like_its_original_in_every_way_even_at_a_third_site(sites, ranks):
    def work(member):
        with member.open("out") as store, store.stream("s").write(7) as w:
            for kind in ELEMENT_TYPES:
                w.put(
                    f"types/{kind}",
                    random_array(kind, (5, 2), member.rank),
                    shape=(5, 6),
                    start=(0, 2 * member.rank),
                )
            large = random_array("f8", (3, 400, 300), member.rank)
            w.put("large", large, shape=(3, 400, 900), start=(0, 0, 300 * member.rank), dims=("z", "y", "x"))
            w.put("sparse", [1.5] * member.rank, shape=10**6, start=1000 * member.rank, fill=-1.0)
            w.append("rows", np.full((member.rank, 3), member.rank))
            w.put("scalar", 2.5)
            w.put("empty", np.zeros((0, 4)))
            w.attrs.update(time=0.25, note={"é": [1, None]})

    ranks(3, work)
    middle, last = sites.receive("in"), sites.receive("third", sender="in")
    assert sites.forward(middle.site).finish() == "every receiver has every step\n"
    sites.start("forward", "in", "s", "--to", last.site).finish()
    for path, receiver in (("in", middle), ("third", last)):
        stop(receiver)
        cli("verify", path)
        assert_alike(*(millpond.open(own, mode="r").stream("s")[7] for own in (path, "out")), range(3))


def test_a_partial_step_stays_partial(sites, puppet):
    members = group(puppet, 2)
    together(members, "commit(s, 0); w = s.write(1, partial=True); share(w, store)")
    members.pop().kill()
    together(members, "w.commit(); w.wait(); s.finish(); store.close()")
    receiver = sites.receive()
    sites.forward(receiver.site).finish()
    stop(receiver)
    with millpond.open("in") as store:
        assert_alike(store.stream("s")[1], millpond.open("out", mode="r").stream("s")[1], [0])
        assert store.stream("s")[1].missing.ranks == [1] and store.stream("s").resume().number == 0


def test_several_streams_go_to_receivers_that_dial_or_are_dialled(sites, store):
    dialled = sites.receive("in")
    sender = sites.forward(dialled.site, "a", "b", "--to", sites.key("in2"), "--accept=127.0.0.1:0")
    sites.start(
        "receive", "in2", "--from", f"{sites.key('out')}@127.0.0.1:{port_of(sender)}", "--connections=2"
    )
    followers = [millpond.open(path, mode="r").stream("a").follow(timeout=60) for path in ("in", "in2")]
    for number in range(5):
        commit(store.stream("a"), number)
        commit(store.stream("b"), number, size=5 * MIB)
        assert [checked(next(follower)) for follower in followers] == [number] * 2
    store.stream("b").finish()
    store.close()
    sender.finish()
    for path, follower in zip(("in", "in2"), followers, strict=True):
        assert list(follower) == []
        assert whole_steps(path, "b") == drained_steps(path, "b") == list(range(5))
        assert [each["state"] for each in json.loads(cli("ls", path, "--json").stdout)] == [
            "closed",
            "finished",
        ]


def test_steps_need_not_drain_where_they_were_written(sites, store):
    s, receiver = store.stream("s", keep=1, drain="lazy"), sites.receive()
    sender = sites.forward(receiver.site)
    wait_for(lambda: "linked with" in sender.stderr)
    commit(s, *range(10))
    wait_for(lambda: s.steps() == [9])
    assert drained_steps("out", "s") == [] and drained_steps("in", "s")[:9] == list(range(9))


@pytest.mark.parametrize(("flags", "arriving"), [([], [0, 1, 2, 3]), (["--skip"], [3])])
def test_steps_wait_for_an_absent_receiver_unless_they_may_be_skipped(sites, flags, arriving):
    sender = sites.forward(sites.key("in"), "s", "--accept=127.0.0.1:0", *flags)
    port_of(sender)
    sender.popen.terminate()
    sender.finish(status=1)
    write(0, 1, 2, 3, keep=1)
    assert drained_steps("out", "s") == arriving
    sites.forward(sites.receive().site, "s", *flags).finish()
    assert whole_steps("in") == arriving and drained_steps("out", "s") == [3]


def test_a_receiver_can_be_forgotten(sites):
    sender = sites.forward(sites.key("in"), "s", "--accept=127.0.0.1:0")
    port_of(sender)
    sender.popen.terminate()
    sender.wait()
    write(0, 1, keep=1)
    sites.forward(sites.key("in"), "s", "--forget").finish()
    assert drained_steps("out", "s") == [1]


@pytest.mark.parametrize(("keep", "left"), [("all", [0, 1, 2, 3]), ("2", [1])])
def test_steps_that_are_written_again_replace_their_copies(sites, keep, left):
    receiver = sites.receive("in", f"--keep={keep}")
    write(0, 1, 2, 3, keep=9)
    sites.forward(receiver.site).finish()
    with millpond.open("out") as store:
        store.stream("s").rewind(0)
        commit(store.stream("s"), 1, size=2 * MIB)
    sites.forward(receiver.site).finish()
    assert whole_steps("in") == left
    assert millpond.open("in", mode="r").stream("s")[1]["x"][...].nbytes == 2 * MIB


def test_a_step_that_was_removed_at_the_receiver_does_not_come_again(sites):
    write(0, 1)
    for number in (1, 2):
        receiver = sites.receive()
        sites.forward(receiver.site).finish()
        stop(receiver)
        cli("rm", "in", "s", number)
        write(number + 1)
    assert whole_steps("in") == [0]


def test_the_receivers_own_step_is_never_replaced(sites):
    write(0, 1)
    write(1, path="in", size=2 * MIB)
    sender = sites.forward(sites.receive().site)
    sender.finish(status=1)
    assert "has a step 1 from elsewhere" in sender.stderr and "waiting for" not in sender.stderr
    assert whole_steps("in") == [0, 1]
    assert millpond.open("in", mode="r").stream("s")[1]["x"][...].nbytes == 2 * MIB


@pytest.mark.parametrize("until", ["close", "finish"])
def test_the_writers_death_is_passed_on_unless_the_job_is_awaited(sites, crash, until):
    crash()
    sender = sites.forward(sites.receive().site, "s", f"--until={until}")
    steps = millpond.open("in", mode="r").stream("s").follow(timeout=60)
    assert [checked(next(steps)) for _ in range(3)] == [0, 1, 2]
    if until == "close":
        sender.finish(status=1)
        assert "whose writer died" in sender.stderr
        with pytest.raises(millpond.WriterLost):
            next(steps)
    else:
        with millpond.open("out") as store:
            commit(store.stream("s"), 3)
            store.stream("s").finish()
        sender.finish()
        assert [checked(step) for step in steps] == [3]


def test_a_wrong_key_is_refused_by_either_end(sites):
    write(0)
    receiver = sites.receive()
    to_impostor = sites.forward(receiver.site.replace(sites.key("in"), sites.key("other")))
    to_impostor.finish(status=1)
    assert "its key is not one that was given here" in to_impostor.stderr
    as_stranger = sites.forward(receiver.site, "s", "--identity=stranger.key")
    as_stranger.finish(status=1)
    assert "does not accept this site's key" in as_stranger.stderr
    wait_for(lambda: "refused 127.0.0.1: its key is not" in receiver.stderr)
    assert millpond.open("in", mode="r").streams() == []


def test_strangers_disturb_nobody_and_the_link_shows_no_data(sites, relay):
    write(0, size=MIB // 4)
    receiver = sites.receive()
    idle = [socket.create_connection(("127.0.0.1", receiver.port)) for _ in range(150)]
    idle[-1].sendall(b"GET / HTTP/1.1\r\n\r\n")
    relay.target = receiver.port
    sites.forward(f"{sites.key('in')}@127.0.0.1:{relay.port}").finish()
    assert whole_steps("in") == [0]
    assert len(relay.sample) > MIB // 4 and content(0)[100:104].tobytes() not in relay.sample
    stop(receiver)
    [each.close() for each in idle]


def test_an_identity_is_private_and_lasts():
    key = cli("key", "--identity", "my key").stdout
    assert cli("key", "--identity", "my key").stdout == key != cli("key", "out").stdout
    assert Path("my key").stat().st_mode & 0o777 == 0o600
    Path("my key").chmod(0o644)
    assert "chmod 600" in cli("key", "--identity", "my key", check=False).stderr
    Path("notes").write_text("mine")
    assert "holds no identity" in cli("key", "--identity", "notes", check=False).stderr
    assert Path("notes").read_text() == "mine"


KEY = "0" * 64


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["s", "--to", "127.0.0.1:7000"], "is not KEY@HOST:PORT"),
        (["s", "--to", f"{KEY}@127.0.0.1"], "is not KEY@HOST:PORT"),
        (["s", "--to", "abc@127.0.0.1:7000"], "is not a key"),
        (["s", "--to", KEY], "has no address"),
        (["s", "--to", KEY, "--to", KEY, "--accept=127.0.0.1:0"], "given twice"),
        (["../s", "--to", KEY, "--accept=127.0.0.1:0"], "stream"),
        (["s", "--to", KEY, "--accept=7000"], "cannot accept connections"),
    ],
)
def test_bad_arguments(words, message):
    refused = cli("forward", "out", *words, check=False)
    assert refused.returncode in (1, 2) and message in refused.stderr
