"""The library as a guest in somebody's process: forks, signals, pipes, and what it leaves behind."""

import os
import signal
import sys
from pathlib import Path

import pytest

import millpond
from mishaps import host_pid, resumed, whole_steps
from support import ROOT, drained_steps, wait_for

pytest_plugins = ["puppets"]


def in_child(parent, source):
    """Run one line in a forked child, which then exits as a program does, and return its status."""
    return parent(f"""
        if (child := os.fork()) == 0:
            try:
                {source}
            except Exception as error:
                print(repr(error), file=__import__("sys").stderr)
                raise SystemExit(1)
            raise SystemExit(0)
        os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    """)


@pytest.mark.parametrize("ending", ["pass", "store.close()", "del store, s, w, x, held"])
def test_a_forked_child_that_exits_harms_nothing(puppet, memory_dir, ending):
    parent = puppet().open(stream={"drain": "lazy"})
    parent("commit(s, 0); held = s[0]; w = s.write(1); x = w.reserve('x', 'uint64', 1024)")
    assert in_child(parent, ending) == 0
    assert drained_steps("out", "s") == [] and host_pid() == parent.pid
    parent("x[:] = content(1); w.commit(); checked(held); store.close()")
    assert whole_steps() == [0, 1]
    assert (parent.stderr, list(memory_dir.iterdir())) == ("", [])


@pytest.mark.parametrize("call", ["s.write(2)", "w.put('y', 1)", "w.commit()", "s.steps()", "checked(held)"])
def test_a_forked_child_cannot_use_its_parents_handles(puppet, call):
    parent = puppet().open()
    parent("commit(s, 0); held = s[0]; w = s.write(1); w.put('x', content(1))")
    assert in_child(parent, call) == 1
    assert "Invalid" in parent.stderr and "fork" in parent.stderr
    parent("w.commit(); store.close()")
    assert whole_steps() == [0, 1]


def test_a_forked_child_opens_the_store_itself(puppet):
    parent = puppet().open()
    parent("commit(s, 0)")
    assert (
        in_child(parent, "commit(millpond.open('out').stream('s'), 1); assert whole_steps() == [0, 1]") == 0
    )
    assert host_pid() == parent.pid
    parent("commit(s, 2); store.close()")
    assert whole_steps() == [0, 1, 2]


def test_forks_while_another_thread_writes(puppet):
    parent = puppet().open(stream={"keep": 1})
    parent("""
        import concurrent.futures, itertools
        commit(s, 0)
        going = True
        numbers = itertools.takewhile(lambda _: going, itertools.count(1))
        writing = concurrent.futures.ThreadPoolExecutor().submit(lambda: [commit(s, n) for n in numbers])
    """)
    for number in range(30):
        assert in_child(parent, f"commit(millpond.open('out').stream('children'), {number})") == 0
    parent("going = False; writing.result(); store.close()")
    assert whole_steps(stream="children") == list(range(30))


LINGER = "if os.fork() == 0: __import__('signal').pause()"


@pytest.mark.parametrize("dying", [0, 1], ids=["host", "guest"])
def test_a_lingering_child_does_not_hide_its_parents_death(puppet, memory_dir, dying):
    # The child keeps the sockets open, and silence would take an hour to count.
    members = [puppet().open(group="job", rank=rank, size=2, failure_timeout="1h") for rank in range(2)]
    survivor = members[1 - dying]
    members[dying]("w = vote(s, 0)")
    survivor("commit(s, 0)")
    members[dying](LINGER)
    members[dying].kill()
    with pytest.raises(millpond.Aborted, match=f"rank {dying} .*died"):
        survivor("commit(s, 1)")
    survivor("store.close()")
    assert whole_steps() == [0] and list(memory_dir.iterdir()) == []


@pytest.mark.parametrize("ending", ["killed", "closed"])
def test_a_lingering_child_does_not_hold_up_the_next_run(puppet, memory_dir, ending):
    parent = puppet().open(stream={"drain": "lazy"})
    parent("commit(s, 0)")
    parent(LINGER)
    parent.kill() if ending == "killed" else parent("store.close()")
    assert resumed(failure_timeout="1h") == 0 and list(memory_dir.iterdir()) == []


def test_a_program_that_it_starts_inherits_no_descriptor(puppet):
    parent = puppet().open()
    parent("commit(s, 0)")
    listing = parent("subprocess.check_output(['ls', '/proc/self/fd'], close_fds=False)")
    assert listing.split() == [b"0", b"1", b"2", b"3"]


JOB = """
import os, sys
from mpi4py.MPI import COMM_WORLD as comm
from mishaps import commit, millpond
store = millpond.open("out", comm)
commit(store.stream("s"), 0, 1)
print("committed", flush=True)
comm.Barrier()
exec(sys.argv[1])
"""


@pytest.mark.parametrize("ending", ["store.close()", "pass", "comm.rank == 1 and os.kill(os.getpid(), 9)"])
def test_mpirun_piped_into_cat_ends(spawn, mpirun, memory_dir, ending):
    reading, writing = os.pipe()
    cat = spawn(["cat"], stdin=reading)
    options = {"env": {"PYTHONPATH": ROOT / "tests"}, "preexec_fn": lambda: os.dup2(writing, 1)}
    job = mpirun(3, sys.executable, "-c", JOB, ending, **options)
    os.close(reading)
    os.close(writing)
    assert cat.finish().count("committed") == 3
    if "kill" in ending:
        assert job.wait() != 0 and resumed() == 1
    else:
        job.finish()
    assert drained_steps("out", "s") == [0, 1] and list(memory_dir.iterdir()) == []


def interrupt(user, source):
    user.begin(source)
    # It has begun the call, so a main thread that sleeps is waiting inside it.
    stat = Path(f"/proc/{user.pid}/stat")
    wait_for(lambda: stat.read_text().rpartition(")")[2].split()[0] == "S", "it to block")
    assert user.is_busy(), user.result()
    user.process.send_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        user.result()


@pytest.mark.parametrize("call", ["w.wait()", "w.wait('drained')", "next(s.follow())"])
def test_ctrl_c_ends_a_wait_and_the_program_can_go_on(puppet, call):
    user = puppet().open(group="job", rank=0, size=2)
    user("w = vote(s, 0)")
    interrupt(user, call)
    puppet().open(group="job", rank=1, size=2)("commit(s, 0); store.close()")
    user("w.wait(); store.close()")
    assert whole_steps() == [0]


@pytest.mark.parametrize("call", ["store.close()", "s.resume()", "s.rewind(-1)"])
def test_ctrl_c_ends_a_call_that_waits_for_another_rank(puppet, call):
    user = puppet().open(group="job", rank=0, size=2)
    user("commit(store.alone().stream('own'), 0); w = vote(s, 0)")
    interrupt(user, call)
    user("store.abandon()")
    user.exit()
    assert resumed() is None and whole_steps(stream="own") == [0]


@pytest.mark.parametrize("call", ["w.put('x', content(1, MIB))", "w.reserve('x', 'uint8', MIB)"])
def test_ctrl_c_ends_a_wait_for_room(puppet, call):
    hog = puppet().open(memory="4M", timeout=0.5)
    hog("commit(s, 0); w = store.stream('hog').write(0); held = []")
    for size in 256 << 10, 4 << 10:
        with pytest.raises(millpond.Full):
            hog(f"while True: held.append(w.reserve(f'x{size}-{{len(held)}}', 'uint8', {size}))")
    user = puppet().open()
    user("w = s.write(1)")
    interrupt(user, call)
    hog("w.abort(); del w, held")
    user("w.abort(); commit(s, 1, size=MIB)")
    assert whole_steps() == [0, 1]


@pytest.mark.parametrize("call", ["store.drain()", "s.steps()", "store.close()", "resumed()"])
def test_ctrl_c_ends_a_wait_for_a_stopped_server(puppet, monkeypatch, call):
    monkeypatch.setenv("MILLPOND_FAILURE_TIMEOUT", "1h")
    host, user = puppet().open(), puppet().open()
    host("commit(s, 0)")
    user("commit(s, 1)")
    host.stop()
    interrupt(user, call)
    host.wake()
    user.exit()
    assert whole_steps() == [0, 1]


def test_ctrl_c_ends_the_watch_on_another_nodes_server(crash, puppet):
    crash(node="a")
    interrupt(puppet(), "resumed(node='b', failure_timeout='1h')")
    assert resumed(node="a") == 2


def test_ctrl_c_ends_a_program_and_what_it_committed_is_drained(python, memory_dir):
    process = python(
        """
        import signal
        from mishaps import commit, millpond, vote
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with millpond.open("out", group="job", rank=0, size=2) as store:
            commit(store.alone().stream("s", drain="lazy"), 0)
            w = vote(store.stream("together"), 0)
            print("waiting")
            w.wait()
        """,
        env={"PYTHONPATH": ROOT / "tests"},
    )
    process.wait_for_output("waiting")
    process.send_signal(signal.SIGINT)
    process.finish(-signal.SIGINT)
    assert drained_steps("out", "s") == [0] and list(memory_dir.iterdir()) == []


def signal_masks(task):
    fields = dict(line.split(":", 1) for line in (task / "status").read_text().splitlines())
    # The C library claims signals 32 and 33 when a process starts its first thread.
    return {name: int(fields[name], 16) & ~(3 << 31) for name in ("SigCgt", "SigIgn", "SigBlk")}


def test_the_library_installs_no_handler_and_its_threads_take_no_signal(python):
    process = python("""
        import os, signal, numpy
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGSTOP)
        import millpond
        store = millpond.open("out")
        with store.stream("s").write(0) as w:
            w.put("x", numpy.zeros(1 << 20), copy=False)
            w.reserve("y", "uint8", 1 << 20)
        w.wait("drained")
        os.kill(os.getpid(), signal.SIGSTOP)
    """)
    main = Path(f"/proc/{process.pid}/task/{process.pid}")
    os.waitpid(process.pid, os.WUNTRACED)
    before = signal_masks(main)
    process.send_signal(signal.SIGCONT)
    os.waitpid(process.pid, os.WUNTRACED)
    assert signal_masks(main) == before

    threads = set(main.parent.iterdir()) - {main}
    assert threads
    for thread in threads:
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM, signal.SIGCHLD:
            assert signal_masks(thread)["SigBlk"] >> (number - 1) & 1


def test_a_storm_of_signals_disturbs_nothing(puppet):
    """Profilers and batch systems send them, and they cut system calls short."""
    user = puppet()
    user("""
        import signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        for n in range(0, 20, 2):
            with millpond.open("out", memory="4M") as store:
                store.stream("s").resume()
                commit(store.stream("s", keep=2), n, n + 1, size=5 * MIB)
            assert whole_steps() == [n, n + 1]
        signal.setitimer(signal.ITIMER_REAL, 0)
    """)


def test_a_clean_stop_leaves_no_process_thread_descriptor_mapping_or_file(puppet, memory_dir):
    members = [puppet() for _ in range(3)]

    def holdings(member):
        process = Path(f"/proc/{member.pid}")
        maps = (process / "maps").read_text()
        return os.listdir(process / "task"), os.listdir(process / "fd"), str(memory_dir) in maps

    for member in members:
        member("pass")
    before = [holdings(member) for member in members]
    for rank, member in enumerate(members):
        member.open(group="job", rank=rank, size=3)
    for member in members:
        member("s.resume(); vote(s, 0); None")
    for member in members:
        member("vote(s, 1).done()")
        assert Path(f"/proc/{member.pid}/task/{member.pid}/children").read_text() == ""
    for member in members:
        member("store.close(); del store, s")

    assert list(memory_dir.iterdir()) == [] and drained_steps("out", "s") == [0, 1]
    wait_for(lambda: [holdings(member) for member in members] == before, "all to be given back")
    assert [member.stderr for member in members] == [""] * 3
