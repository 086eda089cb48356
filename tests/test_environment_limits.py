"""Very large blocks, and machines that allow little."""

import numpy as np
import pytest

import millpond
from mishaps import MIB, OWN_MOUNTS, content, whole_steps
from support import drained_steps

pytest_plugins = ["puppets"]


@pytest.mark.timeout(900)
def test_a_block_above_4_gib():
    # As bytes, so that the number of elements passes 2^32 too.
    size, slab = (4096 + 16) * MIB, 16 * MIB
    block = np.empty(size, np.uint8)
    slabs = list(enumerate(block.view(np.uint64).reshape(-1, slab // 8)))
    for number, part in slabs:
        part[:] = content(number, slab)

    def check(variable):
        assert variable.shape == (size,)
        edge = slice((1 << 32) - 11, (1 << 32) + 13)
        assert variable[edge].tolist() == block[edge].tolist()
        block[:] = 0
        variable.read(out=block)
        assert [number for number, part in slabs if not np.array_equal(part, content(number, slab))] == []

    with millpond.open("out", memory=size + 256 * MIB) as store:
        stream = store.stream("s", drain="lazy")
        with stream.write(0) as w:
            w.put("x", block)
        w.wait()
        check(stream[0]["x"])
        assert drained_steps("out", "s") == []
    with millpond.open("out", mode="r") as store:
        assert not store.live
        check(store.stream("s")[0]["x"])


@pytest.fixture
def small_shm(puppet):
    """A process with a /dev/shm of 64 MiB, as in a container, and no settings."""
    user = puppet(*OWN_MOUNTS, env={"MILLPOND_MEMORY_DIR": ""})
    user("sh('mount -t tmpfs -o size=64m none /dev/shm')")
    return user


def test_a_64_mib_dev_shm(small_shm):
    small_shm.open(stream={"keep": 2})
    small_shm("commit(s, *range(6), size=20 * MIB); commit(s, 6, size=100 * MIB)")
    assert small_shm("len(os.listdir('/dev/shm')), checked(s[6])") == (1, 6)
    assert small_shm("store.close(); os.listdir('/dev/shm')") == []
    assert whole_steps() == [5, 6]

    with pytest.raises(millpond.Full, match=r"/dev/shm is 64.*memory_dir"):
        small_shm.open(memory="1G")


def test_several_stores_share_a_64_mib_dev_shm(small_shm):
    small_shm("""
        streams = [millpond.open(name).stream("s", keep=1) for name in "abc"]
        for stream in streams:
            commit(stream, 0)
        for stream in streams:
            commit(stream, 1, 2, size=40 * MIB)
        for stream in streams:
            stream.store.close()
    """)
    assert [whole_steps(name) for name in "abc"] == [[2]] * 3


def test_a_dev_shm_that_others_fill_never_ends_in_sigbus(small_shm):
    fill = "sh('cat /dev/zero >/dev/shm/filler 2>/dev/null; true')"
    small_shm.open()
    small_shm(f"commit(s, 0); {fill}; commit(s, 1, 2, size=30 * MIB); commit(s, *range(3, 200))")
    small_shm(f"store.close(); {fill}")
    assert whole_steps() == list(range(200))

    with pytest.raises(millpond.Full, match=r"/dev/shm.*memory_dir"):
        small_shm.open()("commit(s, 200)")
    assert small_shm("os.listdir('/dev/shm')") == ["filler"]


def ulimit(option):
    return ["bash", "-c", f'ulimit {option} && exec "$@"', "bash"]


def test_256_descriptors_serve_many_steps_variables_and_streams(puppet):
    user = puppet(*ulimit("-n 256")).open(memory="2M")
    user("""
        writers = [s.write(n) for n in range(300)]
        for w in writers:
            w.put("x", content(w.number, 64 * KIB))
        for w in writers:
            w.commit()
        w.wait()
        held = [s[n] for n in range(300)]
    """)
    assert user("[checked(step) for step in held]") == list(range(300))
    user("""
        with store.stream("wide").write(0) as w:
            for n in range(400):
                w.put(f"v{n}", n)
        for n in range(300):
            vote(store.stream(f"stream {n}"), n)
    """)
    user("store.close()")

    user.open(mode="r")
    assert user("held = [s[n] for n in s]; [checked(step) for step in held]") == list(range(300))
    assert user("sum(map(int, list(store.stream('wide')[0].values())))") == sum(range(400))
    user("cli('ls', 'out'); cli('verify', 'out')")


def test_256_descriptors_serve_a_store_opened_again_and_again(puppet):
    user = puppet(*ulimit("-n 256"))
    user("""
        for n in range(100):
            with millpond.open("out") as store:
                commit(store.stream("s", keep=1), n)
            if n == 0:
                first = len(os.listdir("/proc/self/fd"))
    """)
    assert user("len(os.listdir('/proc/self/fd')) - first") == 0 and whole_steps() == [99]


def test_a_host_that_runs_out_of_descriptors_loses_nothing(puppet):
    user = puppet(*ulimit("-n 256")).open()
    user("""
        commit(s, 0, until="drained")
        files = []
        with suppress(OSError):
            while True:
                files.append(open("/dev/null"))
    """)
    with pytest.raises(millpond.Error, match="Too many open files"):
        user("commit(s, 1, until='drained')")
    user("files.clear(); commit(s, 2); store.close()")
    assert whole_steps() == [0, 1, 2]


@pytest.mark.parametrize("option", ["-v 1000000", "-f 20000"])
def test_the_default_buffer_keeps_within_a_ulimit(puppet, option):
    user = puppet(*ulimit(option))
    # Python ignores this signal, but a C program would die of it.
    user("import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); None")
    user.open(stream={"keep": 1})
    user("commit(s, 0, 1, size=100 * MIB); store.close()")
    assert whole_steps() == [1]

    with pytest.raises(millpond.Full, match=f"ulimit {option[:2]}"):
        user.open(memory="2G")


def test_a_file_size_limit_below_a_chunk_is_a_clear_error(puppet):
    user = puppet(*ulimit("-f 4000"))
    user("import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); None")
    user.open()
    with pytest.raises(millpond.Full, match="ulimit -f"):
        user("commit(s, 0, size=10 * MIB); store.close()")
    user.exit()
    with millpond.open("out") as store:
        store.drain()
    assert whole_steps() == [0]


def test_a_client_that_cannot_map_the_pool_gets_a_clear_error(puppet):
    host = puppet().open()
    host("commit(s, 0, until='drained')")
    guest = puppet(*ulimit("-v 500000"))
    assert guest("whole_steps()") == [0]
    with pytest.raises(millpond.Full, match="ulimit -v"):
        guest.open()("commit(s, 1)")
    host("commit(s, 1); store.close()")
    assert whole_steps() == [0, 1]
