"""What docs/limits.md allows is taken. The rest is refused at once, in little memory, and loses nothing."""

import os
import re
import socket
import struct
from pathlib import Path

import pytest

import millpond
from mishaps import MIB, resumed, whole_steps

pytest_plugins = ["puppets"]

GIB = 1 << 30


def capped(data=GIB // 2):
    return ["prlimit", f"--data={data}", "--cpu=30"]


@pytest.fixture
def user(puppet):
    """It has written step 0, and has step 1 open as `w`. Both must be whole afterwards."""
    user = puppet(*capped()).open(memory="8M")
    user("import time; commit(s, 0); w = s.write(1); w.put('x', content(1))")
    yield user
    user("w.commit(); store.close()")
    assert whole_steps() == [0, 1]


def refused(user, call, words, kind=millpond.Invalid):
    began = user("time.process_time()")
    with pytest.raises(kind, match=words) as caught:
        user(call)
    assert user("time.process_time()") - began < 1, call
    assert len(str(caught.value)) < 10_000, call


def holds(user, call, most, enormous, words, kind=millpond.Invalid):
    """`call` is Python with a number `n`."""
    user(f"n = {most}; {call}; None")
    for beyond in (most + 1, enormous):
        refused(user, f"n = {beyond}; {call}", words, kind)


def test_names(user):
    user("v = store.stream('other').write(0); tx = store.transaction()")
    for call in [
        "store.stream('s' * n)",
        "w.put('a/' + 'v' * (n - 2), 1)",
        "w.put('y', [1], dims=['d' * n])",
        "w.attrs['a' * n] = 1",
        "v.sub('s' * n, count=1).commit()",
        "s.follow(name='f' * n).close()",
        "store.transaction('t' * n).abort()",
        "store.service('s' * n, 'here').close()",
        "store.service('s', 'a' * n).close()",
        "store.table('t', key=int, indexes={'i' * n: int})",
        "millpond.open('out', group='g' * n).close()",
        "millpond.open('out', group='g', run='r' * n).close()",
        "millpond.open('out', mode='r', node='n' * n).close()",
    ]:
        holds(user, call, 255, 4 * MIB, "limit is (255|4095)")
    holds(user, "store.file('f' * n, 'w').close()", 255, 4000, "over 255 bytes")
    holds(user, "store.table('t' * n, key=int)", 252, 4 * MIB, "no room|limit is 255")
    refused(user, "store.file('d/' * 2047 + 'ff', 'w')", "4096 bytes; the limit is 4095")
    user("v.abort(); tx.abort()")


def test_arrays_and_attributes(user):
    holds(user, "w.put(f'axes{n}', np.ones((1,) * n))", 32, 64, "dimensions; the limit is 32")
    refused(user, "w.put('y', [1], shape=[1] * 10**6)", "dimensions; the limit is 32")
    sparse = "w.put(f'sparse{n}', [1.0], shape=n, start=n - 1, fill=0)"
    holds(user, sparse, 2**60 - 1, 2**63 - 1, r"more than 2\^63 bytes")
    refused(user, "w.put('y', [[1]], shape=(2**60, 2**60), fill=0)", r"more than 2\^63 bytes")
    refused(user, "w.put('y', np.broadcast_to(np.uint8(1), 2**60))", "can never fit", millpond.Full)
    refused(user, "w.reserve('y', np.uint8, 2**60)", "can never fit", millpond.Full)
    holds(user, "w.attrs['a'] = json.loads('[' * n + ']' * n)", 100, 200, "the limit is 100")
    holds(user, "store.stream('last').write(n).commit()", 2**63 - 1, 2**200, "at most 9223372036854775807")


def test_tables_and_files(user):
    user("t = store.table('t', key=bytes, indexes={'i': bytes}); f = store.file('f', 'w')")
    holds(user, "t.put(bytes(n), b'')", 4096, 16 * MIB, "limit of a key is 4096")
    holds(user, "t.put(b'', b'', index={'i': bytes(n)})", 4096, 16 * MIB, "limit of a key is 4096")
    holds(user, "store.table(f'fields{n}', key=(int,) * n)", 32, 10**4, "1 to 32 fields")
    indexed = "store.table('indexed', key=int, indexes={f'i{i}': int for i in range(n)})"
    holds(user, indexed, 1000, 10**4, "1000 indexes")
    holds(user, "store.table(f'split{n}', key=int, splits=range(n))", 1024, 10**4, "at most 1024")
    user("store.remove_table('indexed'); store.remove_table('split1024')")
    refused(user, "t.put(b'', bytes(64 * MIB + 1))", "the limit is 64")
    refused(user, "f.seek(2**63 - 1); f.write(b'x')", "beyond the largest file")
    user("f.seek(0); f.write(b'kept'); f.close()")
    assert user("store.file('f').read(2**62), t.get(bytes(4096))") == (b"kept", b"")


def test_groups_transactions_and_settings(user):
    holds(
        user,
        "millpond.open('out', group='g', size=n, mode='r').close()",
        2**23,
        2**32 - 1,
        "limit is 8388608",
    )
    holds(user, "millpond.open('out', mode='r', copies=n).close()", 5, 2**200, "from 1 to 5")
    holds(user, "millpond.open('out', mode='r', spill_dir='d' * n).close()", 4095, 4 * MIB, "limit is 4095")
    refused(user, "millpond.open('other', memory=2**63)", "is not a size")
    refused(user, "millpond.open('other', memory=2**60)", "does not fit", millpond.Full)
    refused(user, "millpond.open('other', memory=MIB - 1)", "below the least")
    user("tx = store.transaction(); [tx.retire_service('s', str(n)) for n in range(4096)]")
    refused(user, "tx.retire_service('s', 'more')", "4096 things", millpond.Full)
    user("tx.abort()")


def test_descriptions_that_would_not_fit_in_a_frame(puppet):
    user = puppet(*capped(2 * GIB)).open(memory="8M")
    user("""
        commit(s, 0); text = 'x' * (97 * MIB); tx = store.transaction()
        for n in (1, 2):
            w = tx.write(s, n); w.attrs['a'] = text
    """)
    with pytest.raises(millpond.Full, match="in a step may take 128"):
        user("w.attrs['b'] = text[: 31 * MIB]")
    with pytest.raises(millpond.Full, match="in a transaction may take 192"):
        user("tx.commit(); tx.wait()")
    user("del tx, w; ranks = [millpond.open('out', group='g', rank=rank, size=2) for rank in (0, 1)]")
    with pytest.raises(millpond.Aborted, match="the limit is 192"):
        user("""
            for rank in ranks:
                with rank.stream('wide').write(0) as w:
                    w.attrs[str(rank.rank)] = text
            w.wait()
        """)
    user("commit(s, 1)")
    assert whole_steps() == [0, 1]


def test_host_lists(spawn):
    Path("repeats").write_text("n[1-100000]\n" * 100_000)
    for flags, words in [
        (["--hosts", "n[0-99999999999]"], "is not a host's name, or a range"),
        (["--hosts", "n[0-100000]"], "more than 100000 hosts"),
        (["--hosts", "a[0-99999]b[0-99999]c[0-99999]"], "more than 100000 hosts"),
        (["--hosts", "n" * 254], "is not a host's name"),
        (["--hosts", "n:4097"], "from 1 to 4096"),
        (["--hostfile", "repeats"], "more than 1000000 hosts"),
        (["--hostfile", "/dev/zero"], "larger than 64 MiB"),
        (["--servers", "65"], "at most 64 servers"),
    ]:
        # Should a list be taken after all, this launcher reaches no host.
        launcher = ["--launcher", "false"] if flags[0] != "--servers" else []
        command = spawn([*capped(), "millpond", "run", "out", *flags, *launcher, "--", "touch", "ran"])
        assert command.wait() > 0 and words in command.stderr and not Path("ran").exists(), flags


@pytest.mark.parametrize("length", [256 * MIB + 1, 4 * GIB - 1])
def test_a_frame_that_is_too_long_ends_its_connection(user, memory_dir, monkeypatch, length):
    (path,) = memory_dir.glob("*/socket-*")
    with monkeypatch.context() as patch, socket.socket(socket.AF_UNIX) as peer:
        patch.chdir(path.parent)
        peer.connect(path.name)
        peer.sendall(struct.pack("<I", length))
        assert peer.recv(1) == b""


def test_files_of_the_directory_that_have_grown(puppet, store):
    with store.stream("s").write(0) as w:
        w.put("x", [1])
    store.close()
    reader = puppet(*capped())
    reader("import time")
    read = "millpond.open('out', mode='r').stream('s')[0]['x'][...].tolist()"
    for name in [".millpond/format", ".millpond/journal/1", "s/0/.millpond", "s/0/x/c.0"]:
        path = Path("out", name)
        size = path.stat().st_size
        for beyond in (GIB + 1, 4 * GIB):
            os.truncate(path, beyond)
            refused(reader, read, re.escape(name) + " is damaged", millpond.Corrupt)
        os.truncate(path, size)
    assert reader(read) == [1]
    refused(reader, "millpond.open('elsewhere', contact='/dev/zero')", "is not a contact")


def test_a_length_of_4_gib_in_the_ledger(crash, puppet, memory_dir):
    crash()
    (ledger,) = memory_dir.glob("*/ledger")
    with ledger.open("r+b") as file:
        (start,) = struct.unpack_from("<Q", file.read(52), 32)
        os.pwrite(file.fileno(), struct.pack("<I", 4 * GIB - 1), start + 4)
    user = puppet(*capped())
    assert user("resumed(memory='8M')") == 1 and "ledger is damaged" in user.stderr
    assert resumed() == 1 and list(memory_dir.glob("*/ledger"))
