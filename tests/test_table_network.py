"""The threads of one process share its way to each table's server, over TCP and over libfabric."""

import signal
from pathlib import Path

import pytest

import millpond
from mishaps import thread_states
from support import wait_for

pytest_plugins = ["puppets", "clusters"]

OPEN = """
    import threading
    from concurrent.futures import ThreadPoolExecutor

    t = store.table("t", key=int, splits=[4000, 8000])

    def work(thread, rounds):
        "Each answer must be to this thread's call. Some calls and replies are large."
        keys = [thread + offset for offset in (0, 4000, 8000)]
        for number in rounds:
            value = f"{thread}.{number} ".encode() * (30_000 if number % 50 == 49 else number % 7)
            t.put(keys[number % 3], value)
            assert t.get(keys[number % 3]) == value
            assert list(t.scan(keys[number % 3], limit=1)) == [(keys[number % 3], value)]
            assert t.get_many(keys)[number % 3] == value
        return number + 1
"""


@pytest.fixture(params=["tcp", "fabric"])
def user(request, cluster, puppet):
    """A process with the table `t`, which has a range on each of three servers."""
    cluster.start(3, transport=request.param)
    user = puppet().open(node="elsewhere", transport=request.param, timeout=60)
    user(OPEN)
    user("wait_for(lambda: len({part.node for part in t.stats()}) == 3, 'the ranges to spread')")
    return user


def test_each_thread_gets_its_own_answers(user):
    assert user("list(ThreadPoolExecutor(12).map(work, range(12), [range(150)] * 12))") == [150] * 12


def test_small_calls_of_many_threads_open_no_connections(user):
    user("work(0, range(49))")
    threads = "list(ThreadPoolExecutor(24).map(work, range(24), [range(40)] * 24))"
    before = len(list(Path(f"/proc/{user.pid}/fd").iterdir()))
    assert user(threads) == [40] * 24
    # The fabric may yet have been connecting to each server.
    assert len(list(Path(f"/proc/{user.pid}/fd").iterdir())) <= before + 2 * 3


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_all_threads_go_on_when_a_server_is_lost(cluster, user, fault):
    user("""
        done, stop = [0] * 8, threading.Event()

        def rounds(thread):
            while not stop.is_set():
                yield done[thread]
                done[thread] += 1

        def go_on():
            goal = max(done) + 30
            wait_for(lambda: min(done) > goal or any(own.done() for own in running), "calls")

        pool = ThreadPoolExecutor(8)
        running = [pool.submit(work, thread, rounds(thread)) for thread in range(8)]
        go_on()
    """)
    cluster.servers[(cluster.root() + 1) % 3].send_signal(fault)
    assert min(user("go_on(); stop.set(); [own.result() for own in running]")) > 60


def test_ctrl_c_ends_only_its_own_threads_call(cluster, user):
    user("work(0, range(20)); t.put(1, b'kept')")
    for server in cluster.servers.values():
        server.send_signal(signal.SIGSTOP)
        wait_for(lambda server=server: thread_states(server.pid) == {"T"}, "it to stop")
    user("pool = ThreadPoolExecutor(3); others = [pool.submit(t.get, 1) for _ in range(3)]")
    user.begin("threading.Timer(0.1, Path('waiting').touch).start(); t.get(1)")
    wait_for(Path("waiting").exists, "the call to wait")
    user.process.send_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        user.result()
    for server in cluster.servers.values():
        server.send_signal(signal.SIGCONT)
    assert user("[own.result() for own in others], work(0, range(20))") == ([b"kept"] * 3, 20)


def test_a_remote_reader_that_turns_writer_makes_its_first_change_once(cluster):
    cluster.start(1, transport="tcp")
    with millpond.open("out", transport="tcp") as store:
        store.table("t", key=int).put(1, b"x")
        store.drain()
    with millpond.open("out", transport="tcp") as store:
        assert store.tables() == ["t"]
        store.remove_table("t")
        assert store.tables() == [] and not Path("out/t.db").exists()
