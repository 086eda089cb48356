"""Under the preload library no death, full buffer or lost server leaves a short file that looks whole."""

import random
import signal
from pathlib import Path

import pytest

from mishaps import UNPRIVILEGED, sh
from preloading import drained, go_on, tree
from support import cli, wait_for

pytest_plugins = ["puppets", "clusters", "preloading"]

NO_CORE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
# Whether each is clean.
ENDINGS = {
    "sys.exit(3)": True,
    "os._exit(0)": True,
    "libc.quick_exit(1)": True,
    "os.execv('/bin/true', ['true'])": True,
    "os._exit(1)": False,
    "os.abort()": False,
    "os.kill(os.getpid(), signal.SIGTERM)": False,
    "os.kill(os.getpid(), signal.SIGKILL)": False,
}


@pytest.mark.parametrize("earlier_has_drained", [False, True])
def test_only_a_clean_end_closes_a_file_and_a_death_leaves_the_earlier_version(served, earlier_has_drained):
    served.run(f"for number in range({len(ENDINGS)}): put(str(number), b'earlier')")
    if earlier_has_drained:
        drained()
    for number, ending in enumerate(ENDINGS):
        code = f"{NO_CORE}; os.fsync(create('{number}', b'new'))"
        writer = served.python(f"{code}; print('written'); {ending}")
        writer.wait()
        assert (writer.stdout, writer.stderr) == ("written\n", "")
    expected = {
        str(number): b"new" if is_clean else b"earlier" for number, is_clean in enumerate(ENDINGS.values())
    }
    wait_for(
        lambda: (
            served.run("print({name: get(name) for name in sorted(filter(str.isdigit, os.listdir()))})")
            == f"{expected}\n"
        )
    )
    assert drained() == expected


@pytest.mark.parametrize(("servers", "drain"), [(1, "eager"), (3, "lazy")])
def test_writing_and_renaming_is_atomic_whenever_the_writer_is_killed(preloaded, cluster, servers, drain):
    cluster.start(servers)
    chance, size = random.Random(servers), 300_000

    def version_of(data):
        assert data == data[:4] * (size // 4)
        return int.from_bytes(data[:4], "big")

    for attempt in range(1, 11):
        writer = preloaded.python(
            f"""
            for version in range({attempt} << 16, 1 << 31):
                with open('state.tmp', 'wb', buffering=0) as file:
                    for _ in range(10):
                        file.write(version.to_bytes(4, 'big') * {size // 40})
                os.rename('state.tmp', 'state')
                print(version)
                if version == {attempt} << 16:
                    # A SIGKILL from a timer, which can fall inside any call.
                    timer, event = ctypes.c_void_p(), struct.pack('Pii48x', 0, signal.SIGKILL, 0)
                    assert libc.timer_create(1, event, ctypes.byref(timer)) == 0
                    delay = struct.pack('4l', 0, 0, 0, {chance.randrange(1, 50_000_000)})
                    libc.timer_settime(timer, 0, delay, None)
            """,
            env={"MILLPOND_POSIX_DRAIN": drain},
        )
        renamed = int(writer.finish(-signal.SIGKILL).split()[-1])
        preloaded.run("open('../seen', 'wb').write(get('state'))")
        seen = version_of(Path("seen").read_bytes())
        assert seen in (renamed, renamed + 1)
        if Path("out/state").exists():
            assert version_of(Path("out/state").read_bytes()) <= seen
    assert version_of(drained()["state"]) == seen


def test_a_full_buffer_gives_enospc_and_keeps_the_earlier_version(preloaded, cluster):
    cluster.add(0, UNPRIVILEGED, memory="4M", timeout="1s")
    preloaded.run("put('a', b'earlier')")
    drained()
    writer = preloaded.paused(
        """
        fd = create('a', b'new')
        pause()
        with fails(errno.ENOSPC):
            for _ in range(64):
                os.write(fd, bytes(1 << 20))
        pause('full')
        with fails(errno.ENOSPC):
            os.write(fd, b'x')
        with fails(errno.ENOSPC):
            os.close(fd)
        """,
        env={"MILLPOND_TIMEOUT": "1s"},
    )
    # Or the buffer would overflow into it.
    sh("find out -ignore_readdir_race -type d -exec chmod a-w {} +")
    go_on(writer, "full")
    sh("find out -ignore_readdir_race -type d -exec chmod u+w {} +")
    go_on(writer)
    assert "millpond: warning" in writer.stderr
    assert drained() == {"a": b"earlier"}


def test_lost_servers_give_eio(served, cluster):
    served.run("put('a', b'earlier'); put('drained', b'safe')")
    drained()
    served.run("put('lost', b'x')")
    writer = served.paused(
        """
        fd = create('a', b'half')
        os.fsync(fd)
        pause()
        with fails(errno.EIO):
            os.write(fd, b' and half')
            os.fsync(fd)
        with fails(errno.EIO):
            os.close(fd)
        for _ in range(3):
            with fails(errno.EIO):
                os.stat('lost')
        assert os.listdir('..')
        """,
        env={"MILLPOND_TIMEOUT": "1s", "MILLPOND_FAILURE_TIMEOUT": "1s"},
    )
    cluster.lose(0)
    go_on(writer)
    warnings = writer.stderr.splitlines()
    assert warnings and len(set(warnings)) == len(warnings)
    assert tree() == {"a": b"earlier", "drained": b"safe"}


def test_after_a_clean_stop_the_directory_serves(served):
    served.run("put('a', b'one')")
    cli("down", "out")
    served.run("assert get('a') == b'one'; os.rename('a', 'b'); open('c', 'w').write('two')")
    assert tree() == {"b": b"one", "c": b"two"}
