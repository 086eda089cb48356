"""Tables' handles among threads, signals, forks and the interpreter's exit."""

import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import millpond
from support import wait_for

pytest_plugins = ["puppets"]

FILL = "t = store.table('t', key=int); t.put_many(np.arange(5000), np.arange(5000))"


def test_threads_share_a_table_and_a_scan_is_lazy(store):
    t, keys = store.table("t", key=int), np.arange(20_000)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda own: t.put_many(own, own), np.split(keys, 8)))
        scan = t.scan()
        assert next(scan)[0] == 0
        t.put(len(keys), b"later")
        found = threads.map(lambda _: [key for key, _ in scan], range(4))
        assert sorted(key for own in found for key in own) == [*keys[1:], len(keys)]


def test_other_threads_run_during_a_wait_and_ctrl_c_ends_it(puppet, tmp_path):
    host, user = puppet().open(), puppet()
    host(FILL)
    user.open()("import threading; t = store.table('t'); scan = t.scan(); found = [next(scan)]")
    host.stop()
    for number, call in enumerate(
        ["t.get_many(np.arange(9))", "t.put_many([1], [b''])", "found.extend(scan)"]
    ):
        user.begin(f"threading.Timer(0.2, Path('ran.{number}').touch).start(); {call}")
        wait_for((tmp_path / f"ran.{number}").exists, "the other thread")
        user.process.send_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            user.result()
    host.wake()
    assert user("[key for key, _ in [*found, *scan]]") == list(range(5000))


def test_a_forked_child_gets_errors_and_harms_nothing(puppet):
    parent = puppet().open()
    parent(FILL)
    fork = """
        index, scan = t.add_index("i", int), t.scan()
        if (child := os.fork()) == 0:
            refused = 0
            for call in (t.first, t.stats, scan.__next__, lambda: t.delete(1), lambda: index.add(1, 1)):
                try:
                    call()
                except millpond.Invalid:
                    refused += 1
            del t, index, scan, s, store
            os._exit(refused)
        os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), len(list(scan))
    """
    assert parent(fork) == (5, 5000)


def test_a_scan_keeps_its_store_open_until_exit(python, out, memory_dir):
    code = """
        import millpond
        t = millpond.open("out").table("t", key=int)
        t.put(1, b"kept")
        scan = t.scan()
        del t
        print(next(scan))
    """
    assert python(code).finish() == "(1, b'kept')\n"
    assert list(memory_dir.iterdir()) == []
    with millpond.open(out) as store:
        t = store.table("t")
        assert t.get(1) == b"kept"
    with pytest.raises(millpond.Invalid, match="closed"):
        t.put(2, b"")


def test_an_embedded_server_drains_a_table_before_it_leaves_a_remote_writer(puppet):
    millpond.open("out").close()
    host = puppet().open(contact="contact.json")
    host("store.table('t', key=int).put(0, b'host')")
    guest = puppet().open("unseen", contact="contact.json", node="afar")
    guest("store.table('t').put(1, b'guest')")
    host("store.close()")
    with closing(sqlite3.connect("file:out/t.db?mode=ro", uri=True)) as file:
        assert dict(file.execute("SELECT key, value FROM records")) == {0: b"host", 1: b"guest"}
