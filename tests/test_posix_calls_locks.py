"""Advisory locks between preloaded processes."""

import pytest

from preloading import drained, go_on, tree

pytest_plugins = ["puppets", "clusters", "preloading"]

RECORD = "struct.pack('hhqqi', {kind}, 0, 0, 0, 0)"
# Each takes `fd`, and gives how to wait for the lock, to try for it, and to release it.
FAMILIES = {
    "flock": [
        f"fcntl.flock(fd, {how})"
        for how in ("fcntl.LOCK_EX", "fcntl.LOCK_EX | fcntl.LOCK_NB", "fcntl.LOCK_UN")
    ],
    "fcntl": [
        f"fcntl.lockf(fd, {how})"
        for how in ("fcntl.LOCK_EX", "fcntl.LOCK_EX | fcntl.LOCK_NB", "fcntl.LOCK_UN")
    ],
    "lockf": [f"os.lockf(fd, os.{how}, 0)" for how in ("F_LOCK", "F_TLOCK", "F_ULOCK")],
    "ofd": [
        f"fcntl.fcntl(fd, fcntl.F_OFD_{command}, {RECORD.format(kind=f'fcntl.F_{kind}')})"
        for command, kind in [("SETLKW", "WRLCK"), ("SETLK", "WRLCK"), ("SETLK", "UNLCK")]
    ],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_no_count_under_a_lock_is_lost(served, family):
    lock, _, unlock = FAMILIES[family]
    code = f"""
        fd = os.open('count', os.O_RDWR | os.O_CREAT)
        pause()
        for _ in range(25):
            {lock}
            os.pwrite(fd, b'%d' % (int(os.pread(fd, 9, 0) or 0) + 1), 0)
            {unlock}
        assert is_served(fd)
    """
    counters = [served.paused(code) for _ in range(3)]
    for counter in counters:
        counter.popen.stdin.close()
    for counter in counters:
        counter.finish()
    assert drained() == {"count": b"75"}


@pytest.mark.parametrize("family", ["flock", "fcntl", "ofd"])
def test_a_lock_outlasts_a_handover_and_ends_with_its_holder(served, spawn, family):
    lock, attempt, _ = FAMILIES[family]
    holder = served.paused(f"""
        fd = create('a', b'x')
        {lock}
        pause()
        libc.ioctl(fd, 2, ctypes.byref(ctypes.c_int()))
        assert not is_served(fd)
        pause('handed over')
    """)
    refused = f"fd = os.open('a', os.O_RDWR)\nwith fails(errno.EAGAIN): {attempt}"
    served.run(refused)
    assert tree() == {}
    go_on(holder, "handed over")
    served.run(refused)
    served.run(refused, env={"LD_PRELOAD": ""})
    waiter = served.python(f"fd = os.open('a', os.O_RDWR); print('waiting'); {lock}")
    waiter.wait_for_output("waiting")
    holder.kill()
    waiter.finish()


def test_ranges_are_told_apart_and_a_refusal_leaves_what_was_held(served):
    served.run("put('a', bytes(100))")
    drained()
    # Only read, so it is the file in the directory.
    reader = served.paused("fd = os.open('a', os.O_RDONLY); fcntl.lockf(fd, fcntl.LOCK_SH, 10, 20); pause()")
    writer = served.paused(f"""
        fd = os.open('a', os.O_RDWR)
        fcntl.lockf(fd, fcntl.LOCK_EX, 10, 0)
        with fails(errno.EAGAIN):
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 50, 0)
        asked = struct.pack('hhqqi', fcntl.F_WRLCK, os.SEEK_END, -75, -1, 0)
        found = struct.unpack('hhqqi', fcntl.fcntl(fd, fcntl.F_GETLK, asked))
        assert found == (fcntl.F_RDLCK, 0, 20, 10, {reader.pid})
        pause()
    """)
    served.run("""
        fd = os.open('a', os.O_WRONLY)
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 10, 10)
        with fails(errno.EACCES):
            os.lockf(fd, os.F_TEST, 1)
        with fails(errno.EBADF):
            fcntl.lockf(fd, fcntl.LOCK_SH)
    """)
    go_on(writer)


def test_a_signal_interrupts_the_wait(served):
    served.run("""
        first, second = create('a'), os.open('a', os.O_RDWR)
        fcntl.flock(first, fcntl.LOCK_EX)
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        assert libc.flock(second, fcntl.LOCK_EX) == -1 and ctypes.get_errno() == errno.EINTR
        signal.setitimer(signal.ITIMER_REAL, 0)
        os.close(first)
        fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
    """)
