"""Opening, sharing and closing a store, and its settings."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

import millpond
from samples import assert_same, write_step
from support import cli, drained_steps


def server(out, *flags):
    (only,) = json.loads(cli("status", out, "--json", *flags).stdout)["servers"]
    return only


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def test_close_drains_and_frees_the_memory(out, memory_dir):
    store = millpond.open("out")
    assert (store.path, store.rank, store.size) == (out, 0, 1)
    stream = store.stream("s", drain="lazy")
    with stream.write(0) as w:
        w.put("a", np.arange(1 << 20), copy=False)
    unfinished = stream.write(1)
    assert store.live
    assert list(memory_dir.iterdir())
    with pytest.raises(millpond.Aborted, match=r"step 1 .* closed before"):
        store.close()
    store.close()
    assert drained_steps(out, "s") == [0]
    assert list(memory_dir.iterdir()) == []
    assert_same(stream[0]["a"], np.arange(1 << 20))
    with pytest.raises(millpond.Invalid, match="closed"):
        stream.write(2)
    with pytest.raises(millpond.Aborted):
        unfinished.commit()


def test_an_exception_leaves_with_unmasked_and_keeps_what_is_committed(out):
    with pytest.raises(ZeroDivisionError), millpond.open(out) as store:
        write_step(store.stream("s", drain="lazy"), 0)
        with store.stream("s").write(1) as w:
            w.put("holed", [1], shape=2)
        raise ZeroDivisionError
    assert drained_steps(out, "s") == [0]


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("1 / 0", 1)])
def test_an_unclosed_store_is_drained_at_exit(python, out, memory_dir, ending, status):
    code = f"""
        import atexit, millpond

        @atexit.register
        def last_words():
            with stream.write(1) as w:
                w.put("a", 1)
            w.wait()

        stream = millpond.open("out").stream("s", drain="lazy")
        with stream.write(0) as w:
            w.put("a", 0)
        {ending}
    """
    process = python(code)
    process.finish(status)
    assert "millpond" not in process.stderr
    assert drained_steps(out, "s") == [0, 1]
    assert list(memory_dir.iterdir()) == []


def test_a_failure_found_at_exit_is_a_warning(python):
    code = """
        import millpond
        with millpond.open("out").stream("s").write(0) as w:
            w.put("holed", [1], shape=2)
    """
    process = python(code)
    process.finish()
    assert "millpond: warning:" in process.stderr
    assert '"holed"' in process.stderr


def test_threads_share_a_store(store):
    def own_stream(index):
        stream = store.stream(f"s{index}", keep=2)
        for number in range(25):
            write_step(stream, number, a=np.full(1000, index * number))
            assert (stream.latest()["a"][:] == index * number).all()

    whole = np.arange(64 * 5000).reshape(64, -1)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(own_stream, range(8)))

        stream = store.stream("shared")
        following = pool.submit(lambda: [step.number for step in stream.follow()])
        with stream.write(0) as w:
            list(pool.map(lambda i: w.put("a", whole[i : i + 1], whole.shape, (i, 0)), range(64)))
        w.wait()
        stream.finish()
        assert following.result() == [0]
        assert_same(list(pool.map(stream[0]["a"].__getitem__, range(64))), whole)


def test_read_only_changes_nothing_and_starts_no_server(out, memory_dir):
    with pytest.raises(millpond.NotFound, match="out"):
        millpond.open(out, mode="r")
    assert not out.exists()

    with millpond.open(out) as store:
        write_step(store.stream("s"), 0)
    before = files(out)
    with millpond.open(out, mode="r", memory="8M") as store:
        stream = store.stream("s")
        assert stream.resume()["n"][()] == 0
        for change in (lambda: stream.write(1), lambda: stream.rewind(-1), stream.finish):
            with pytest.raises((millpond.Invalid, millpond.Denied)):
                change()
        with pytest.raises((millpond.Invalid, millpond.Denied)):
            store.stream("s", keep=1)
        assert not store.live
        assert list(memory_dir.iterdir()) == []
    assert files(out) == before


def test_a_reader_uses_the_server_while_there_is_one(store, out):
    write_step(store.stream("s", drain="lazy"), 0)
    with millpond.open(out, mode="r") as reader:
        assert reader.live
        step = reader.stream("s")[0]
        assert step["n"][()] == 0
        assert drained_steps(out, "s") == []
        store.close()
        assert step["n"][()] == reader.stream("s")[0]["n"][()] == 0
        assert not reader.live


def test_a_casual_reader_starts_no_server(out, memory_dir):
    with millpond.open(out) as store:
        write_step(store.stream("s"), 0)
    with millpond.open(out) as store:
        assert store.stream("s").latest()["n"][()] == 0
        assert not store.live
        assert list(memory_dir.iterdir()) == []


@pytest.mark.parametrize("memory", [8 << 20, float(8 << 20), np.int64(8 << 20), "8M", "8 MiB"])
def test_a_keyword_beats_a_variable(out, monkeypatch, memory):
    monkeypatch.setenv("MILLPOND_MEMORY", "16M")
    with millpond.open(out, memory=memory):
        assert server(out)["memory"] == 8 << 20
    with millpond.open(out, memory=None):
        assert server(out)["memory"] == 16 << 20


def test_paths_and_times_as_settings(out, memory_dir):
    folder = memory_dir / "with space"
    folder.mkdir()
    times = {"timeout": timedelta(minutes=1), "failure_timeout": 2.5}
    with millpond.open(os.fsencode(out), memory_dir=folder, node="n07", **times) as store:
        write_step(store.stream("s"), 0)
        found = server(out, "--memory-dir", folder, "--node", "n07")
        assert (found["node"], found["pid"]) == ("n07", os.getpid())
        assert found["paths"] == [str(path) for path in folder.iterdir()]


def test_timeout_limits_the_wait_for_a_rank_that_never_comes(out):
    store = millpond.open(out, group="g", rank=0, size=2, timeout=timedelta(milliseconds=500))
    with store.stream("s").write(0) as w:
        w.put("a", 1)
    with pytest.raises((millpond.Timeout, millpond.Aborted), match="rank 1"):
        w.wait()
    store.abandon()


def test_an_unknown_variable_only_warns(out, monkeypatch, capfd):
    monkeypatch.setenv("MILLPOND_MEMROY", "1G")
    millpond.open(out).close()
    assert "MILLPOND_MEMORY" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memroy": "1G"}, 'did you mean "memory"'),
        ({"memory": "lots"}, "memory"),
        ({"memory": -1}, "memory"),
        ({"memory": [1]}, "memory"),
        ({"timeout": True}, "timeout"),
        ({"mode": "w"}, "mode"),
        ({"size": 2}, "group"),
        ({"group": "g", "rank": 2, "size": 2}, "rank"),
        ({"group": "g", "rank": "0"}, "rank"),
        ({"group": "g", "size": 0}, "size"),
        ({"group": ""}, "group"),
        ({"comm": "r"}, "mode="),
    ],
)
def test_bad_arguments_to_open(out, options, words):
    with pytest.raises(millpond.Invalid, match=words):
        millpond.open(out, **options)
    assert not out.exists()
