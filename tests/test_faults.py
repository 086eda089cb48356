"""Processes that die or are stopped at chosen moments, and a node that loses its memory."""

import shutil

import pytest

import millpond
from mishaps import checked, host_pid, resumed, status, whole_steps
from support import cli, drained_steps

pytest_plugins = ["puppets"]


@pytest.fixture
def group(puppet):
    """group(size) gives the members of a run. The first to open, rank 0, hosts the server if none runs."""

    def group(size, **options):
        members = [puppet() for _ in range(size)]
        return [one.open(group="job", rank=rank, size=size, **options) for rank, one in enumerate(members)]

    return group


def commit_together(members, number):
    for member in members:
        member(f"w = vote(s, {number})")
    for member in members:
        member("w.wait()")


@pytest.mark.parametrize("dying", [0, 1], ids=["host", "guest"])
@pytest.mark.parametrize(
    "progress", ["pass", "w = s.write(1); w.put('x', content(1))"], ids=["idle", "writing"]
)
def test_a_member_that_dies_before_voting_aborts_the_step(group, memory_dir, dying, progress):
    members = group(2)
    assert host_pid() == members[0].pid
    commit_together(members, 0)
    survivor = members[1 - dying]
    survivor("w = vote(s, 1)")
    members[dying](progress)
    members[dying].kill()

    with pytest.raises(millpond.Aborted, match=f'step 1 of "s" .*rank {dying} .*before voting') as caught:
        survivor("w.wait()")
    assert caught.value.step == 1
    survivor("store.close()")
    assert whole_steps() == drained_steps("out", "s") == [0]
    assert list(memory_dir.iterdir()) == []


@pytest.mark.parametrize("dying", [0, 1], ids=["host", "guest"])
def test_a_member_that_dies_after_voting_does_not(group, memory_dir, dying):
    members = group(2)
    members[dying]("vote(s, 0); w = vote(s, 1)")
    # An answer shows that the server has had all that was sent before.
    members[dying]("s.steps()")
    members[dying].kill()
    members[1 - dying]("commit(s, 0, 1); store.close()")
    assert whole_steps() == drained_steps("out", "s") == [0, 1]
    assert list(memory_dir.iterdir()) == []


def test_a_writer_killed_right_after_commit_has_voted(puppet):
    host = puppet().open()
    host("commit(s, 0)")
    writer = puppet().open()
    writer.begin("vote(s, 1); os.kill(os.getpid(), 9)")
    writer.process.wait()
    host("wait_for(lambda: s.steps() == [0, 1]); store.close()")
    assert whole_steps() == [0, 1]


def test_a_takeover_keeps_open_steps_reserved_arrays_and_held_steps(puppet, memory_dir):
    host = puppet().open(stream={"keep": 1})
    host("commit(s, 0)")
    other = puppet().open()
    other("held = s[0]; commit(s, 1); w = s.write(2); x = w.reserve('x', 'uint64', 1024); w.put('y', 7)")
    assert host_pid() == host.pid
    host.kill()

    other("x[:] = content(2); w.commit(); w.wait()")
    assert host_pid() == other.pid
    assert other("checked(held), checked(s[2]), int(s[2]['y'])") == (0, 2, 7)
    other("held.close(); store.close()")
    assert whole_steps() == drained_steps("out", "s") == [2]
    assert (other.stderr, list(memory_dir.iterdir())) == ("", [])


def test_an_idle_writer_takes_over_and_drains_unasked(puppet):
    host = puppet().open(stream={"drain": "lazy"})
    host("commit(s, 0)")
    other = puppet().open()
    other("commit(s, 1)")
    host.kill()
    cli("drain", "out")
    assert drained_steps("out", "s") == [0, 1]
    other("commit(s, 2); store.close()")
    assert whole_steps() == [0, 1, 2]


def test_a_reader_outlives_the_server(puppet):
    writer = puppet().open(stream={"drain": "lazy"})
    writer("commit(s, 0, until='drained'); commit(s, 1)")
    with millpond.open("out", mode="r") as store:
        stream = store.stream("s")
        assert checked(stream[1]) == 1
        writer.kill()
        assert stream.steps() == [0] and checked(stream[0]) == 0 and not store.live
    assert resumed() == 1


def test_a_killed_standalone_server_is_succeeded_by_the_next(spawn, puppet, memory_dir):
    server = spawn(["millpond", "serve", "out"])
    server.wait_for_output("serving")
    writer = puppet().open(stream={"drain": "lazy"})
    writer("commit(s, 0, 1); store.close()")
    server.kill()
    assert drained_steps("out", "s") == [] and status()["undrained_bytes"] > 0

    server = spawn(["millpond", "serve", "out"])
    server.wait_for_output("serving")
    assert whole_steps() == [0, 1]
    cli("down", "out")
    server.finish()
    assert drained_steps("out", "s") == [0, 1] and list(memory_dir.iterdir()) == []


def test_an_earlier_run_that_wakes_is_fenced_and_harms_nothing(spawn, group):
    spawn(["millpond", "serve", "out", "--memory", "4M"]).wait_for_output("serving")
    old = group(2, run="old")
    commit_together(old, 0)
    old[0]("w = vote(s, 1)")
    old[1]("w = s.write(1); x = w.reserve('x', 'uint64', 512, shape=1024, start=512)")
    for member in old:
        member.stop()

    new = group(3, run="new")
    assert [member("checked(s.resume())") for member in new] == [0, 0, 0]
    # These steps go round the buffer several times, but must keep off the pages that the old run holds.
    for member in new:
        member("for n in range(1, 13): w = vote(s, n, MIB)")
    for member in new:
        member("w.wait()")

    for member in old:
        member.wake()
    with pytest.raises(millpond.Aborted, match="later run"):
        old[1]("x[:] = 666; w.commit(); w.wait()")
    for source in "w.wait()", "commit(s, 99)", "s.rewind(-1)":
        with pytest.raises(millpond.Aborted, match="later run"):
            old[0](source)
    commit_together(new, 13)
    assert whole_steps() == list(range(14))


def test_a_server_that_was_taken_for_dead_is_fenced_when_it_wakes(puppet):
    old = puppet().open(stream={"drain": "lazy"}, node="a", failure_timeout=1)
    old("commit(s, 0, until='drained')")
    old("with s.write(1) as w: w.put('x', content(666))")
    old("w.wait()")
    old.stop()

    new = puppet().open(node="b", failure_timeout=1)
    assert new("checked(s.resume())") == 0
    new("commit(s, 1, until='drained')")
    old.wake()
    with pytest.raises(millpond.Error) as caught:
        old("commit(s, 2, until='drained')")
    assert not isinstance(caught.value, millpond.Timeout)
    old.exit()
    new("store.close()")
    assert whole_steps() == drained_steps("out", "s") == [0, 1]


def test_a_stopped_member_does_not_hang_the_others(group):
    # `timeout` stays at ten minutes, so only failure_timeout can end these waits in time.
    first, second = group(2, failure_timeout=2)
    commit_together([first, second], 0)
    second.stop()
    with pytest.raises(millpond.Aborted, match=r"rank 1 .*silent"):
        first("commit(s, 1)")
    first("store.close()")
    assert drained_steps("out", "s") == [0]

    second.wake()
    with pytest.raises(millpond.Aborted):
        second("commit(s, 1)")
    second("store.close()")
    assert whole_steps() == [0]


@pytest.mark.parametrize("call", ["commit(s, 1)", "s.resume()", "store.drain()", "store.close()"])
def test_a_stopped_host_does_not_hang_the_others(group, call):
    host, guest = group(2, failure_timeout=2)
    commit_together([host, guest], 0)
    host.stop()
    # The outcome is unknown, so this is no abort.
    with pytest.raises(millpond.Unavailable, match=str(host.pid)):
        guest(call)
    guest.exit()
    host.wake()
    host("store.close()")
    assert whole_steps() == [0]


def test_a_stopped_host_does_not_hang_newcomers_and_serves_again_when_it_wakes(puppet):
    host = puppet().open(failure_timeout=2)
    host("commit(s, 0, until='drained')")
    host.stop()
    with pytest.raises(millpond.Unavailable, match=str(host.pid)):
        puppet().open(failure_timeout=1)("commit(s, 1)")
    assert puppet(env={"MILLPOND_FAILURE_TIMEOUT": 1})("whole_steps()") == [0]
    assert str(host.pid) in "".join(
        (done := cli("status", "out", "--failure-timeout", 1, check=False)).stdout + done.stderr
    )
    host.wake()
    puppet().open()("commit(s, 1)")
    host("commit(s, 2)")
    assert whole_steps() == [0, 1, 2]


def test_a_job_that_is_suspended_whole_goes_on(group, puppet):
    members = group(3, failure_timeout=2)
    members[1]("w = vote(s, 0)")
    for member in members:
        member.stop()
    # This call gives up only when more than their failure_timeout has passed.
    with pytest.raises(millpond.Unavailable):
        puppet().open(failure_timeout=3)("commit(store.stream('other'), 0)")
    for member in members:
        member.wake()
    commit_together([members[0], members[2]], 0)
    members[1]("w.wait()")


def test_losing_the_nodes_memory_keeps_what_was_drained_and_resume_warns(crash, puppet, memory_dir):
    crash(failure_timeout=1)
    (folder,) = memory_dir.iterdir()
    shutil.rmtree(folder)
    assert whole_steps() == [0, 1]

    writer = puppet().open(failure_timeout=1)
    assert writer("checked(s.resume())") == 1
    assert "millpond: warning" in writer.stderr and "lost" in writer.stderr
    writer("commit(s, 2); store.close()")
    assert whole_steps() == [0, 1, 2]

    rerun = puppet()
    assert (rerun("resumed()"), rerun.stderr) == (2, "")


def test_a_buffer_removed_under_a_running_job_loses_nothing_silently(puppet, memory_dir):
    """systemd's RemoveIPC does this when its owner logs out."""
    writer = puppet().open(stream={"drain": "lazy"})
    writer("commit(s, 0, until='drained'); commit(s, 1)")
    (folder,) = memory_dir.iterdir()
    shutil.rmtree(folder)
    writer("commit(s, 2); store.close()")
    assert whole_steps() == [0, 1, 2]


@pytest.mark.parametrize("server", ["embedded", "standalone"])
@pytest.mark.parametrize("mode", ["a", "r"])
def test_a_follower_gets_every_step_and_then_writer_lost(spawn, puppet, server, mode):
    if server == "standalone":
        spawn(["millpond", "serve", "out"]).wait_for_output("serving")
    writer = puppet().open()
    writer("commit(s, 0)")
    follower = puppet().open(mode=mode)
    follower("steps = s.follow(); seen = [checked(next(steps))]")
    writer("commit(s, 1, 2, until='drained'); w = s.write(3); w.put('x', content(3))")
    follower.begin("for step in steps: seen.append(checked(step))")
    writer.kill()
    with pytest.raises(millpond.WriterLost, match='"s"'):
        follower.result()
    assert follower("seen") == [0, 1, 2]


def test_a_follower_that_dies_no_longer_holds_back_keep(puppet):
    writer = puppet().open(stream={"keep": 1})
    writer("commit(s, 0)")
    follower = puppet().open(mode="r")
    follower("steps = s.follow(); held = next(steps)")
    writer("commit(s, 1, 2)")
    assert {1, 2} <= set(writer("s.steps()"))
    follower.kill()
    writer("wait_for(lambda: s.steps() == drained_steps('out', 's') == [2])")
