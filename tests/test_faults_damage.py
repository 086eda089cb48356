"""Damaged bytes and newer formats: right bytes or an error, and what is whole stays."""

import json
import os
import struct
from pathlib import Path

import pytest

import millpond
from mishaps import KIB, checked, commit, content, resumed, snapshot, whole_steps
from support import cli, drained_steps, listed_steps, wait_for

pytest_plugins = ["puppets", "clusters"]


def flip_bit(path, offset):
    with open(path, "r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 4]), offset)


def rot(path):
    """Flip a bit as a disk would, leaving the file's times."""
    before = path.stat()
    flip_bit(path, before.st_size // 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


HARMS = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "flipped": rot,
    "missing": os.remove,
}


def chunk_of(number):
    return Path(f"out/s/{number}/x/c.0").absolute()


@pytest.fixture
def drained():
    with millpond.open("out") as store:
        commit(store.stream("s"), 0, 1, 2, size=600 * KIB)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("file", ["x/c.0", ".millpond"], ids=["chunk", "manifest"])
def test_a_damaged_step_is_reported_and_resume_falls_back(drained, capfd, harm, file):
    path = Path("out/s/2", file).absolute()
    HARMS[harm](path)
    for mode in "ra":
        with millpond.open("out", mode=mode) as store:
            with pytest.raises(millpond.Corrupt, match=str(path)) as caught:
                store.stream("s")[2]["x"][...]
            assert caught.value.step == 2
            assert checked(store.stream("s")[1]) == 1

    assert [number for number, step in listed_steps("out", "s").items() if step["damage"]] == [2]
    verified = cli("verify", "out", check=False)
    assert verified.returncode == 1 and str(path) in verified.stdout and verified.stdout.count("step 2") == 1

    with millpond.open("out") as store:
        stream = store.stream("s")
        assert checked(stream.resume()) == 1
        warning = capfd.readouterr().err
        assert 'step 2 of "s"' in warning and path.name in warning
        commit(stream, 2)
    assert whole_steps() == [0, 1, 2]
    cli("verify", "out")
    assert any(Path("out/.millpond/damaged").rglob("zarr.json"))


def test_a_chunk_of_another_step_is_damage_although_its_own_checksum_holds(drained):
    chunk_of(2).write_bytes(chunk_of(1).read_bytes())
    with pytest.raises(millpond.Corrupt):
        whole_steps()
    assert resumed() == 1


def test_every_rank_falls_back_to_the_same_step(drained, puppet):
    # Only the last rank would read the damaged part.
    flip_bit(chunk_of(2), 599 * KIB)
    members = [puppet().open(group="job", rank=rank, size=3) for rank in range(3)]
    assert [member("s.resume().number") for member in members] == [1, 1, 1]


def test_with_no_whole_step_resume_refuses_to_start_from_scratch(drained):
    for number in range(3):
        rot(chunk_of(number))
    for _ in range(2):
        with pytest.raises(millpond.Corrupt, match=r"rewind\(-1\)"):
            resumed()
    with millpond.open("out") as store:
        stream = store.stream("s")
        stream.rewind(-1)
        assert stream.resume() is None
        commit(stream, 0)
    assert whole_steps() == [0]


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_journal_is_an_error_and_removes_no_step(drained, harm):
    records = [path for path in Path("out/.millpond/journal").iterdir() if path.name.isdigit()]
    HARMS[harm](max(records, key=lambda path: int(path.name)))
    steps = snapshot("out/s")
    for call in whole_steps, resumed:
        with pytest.raises(millpond.Corrupt, match="journal"):
            call()
    for command in "ls", "verify":
        done = cli(command, "out", check=False)
        assert done.returncode == 1 and "journal" in done.stdout + done.stderr
    assert snapshot("out/s") == steps


def flip_in_pool(memory_dir, number, folder="*"):
    (pool,) = memory_dir.glob(f"{folder}/pool")
    with pool.open("rb") as file:
        flip_bit(pool, file.read(8 << 20).index(content(number)[500:508].tobytes()))


def test_resume_passes_over_a_flipped_bit_in_a_crashed_buffer(crash, memory_dir, capfd):
    crash()
    flip_in_pool(memory_dir, 2)
    assert resumed() == 1
    assert 'step 2 of "s"' in capfd.readouterr().err
    assert whole_steps() == drained_steps("out", "s") == [0, 1]


def test_a_flipped_bit_in_the_buffer_is_never_read_or_drained(puppet, memory_dir):
    writer = puppet().open(stream={"drain": "lazy", "keep": 1})
    writer("commit(s, 0, until='drained'); commit(s, 1)")
    flip_in_pool(memory_dir, 1)
    verified = cli("verify", "out", check=False)
    assert verified.returncode == 1 and 'step 1 of "s"' in verified.stdout
    with pytest.raises(millpond.Corrupt, match='step 1 of "s"'):
        writer("s[1]['x'][...]")
    with pytest.raises(millpond.Corrupt, match='step 1 of "s"'):
        writer("store.close()")
    # The step that it displaced is still there.
    assert drained_steps("out", "s") == [0] and resumed() == 0


def test_a_lost_step_of_a_lazy_stream_does_not_hold_up_its_claimants(puppet, memory_dir):
    writer = puppet().open(stream={"drain": "lazy"})
    writer("commit(s, 0, 1)")
    flip_in_pool(memory_dir, 0)
    with pytest.raises(millpond.Corrupt, match='step 0 of "s"'):
        writer("with store.transaction() as tx: tx.claim(s)['x'][...]")
    wait_for(lambda: list(listed_steps("out", "s")) == [1], "the step to be given up")
    with millpond.open("out") as store, store.transaction() as tx:
        assert checked(tx.claim(store.stream("s"))) == 1


@pytest.mark.parametrize("crashed", [False, True], ids=["live", "crashed"])
def test_a_flipped_bit_in_the_buffer_is_harmless_once_the_step_is_drained(puppet, memory_dir, crashed):
    writer = puppet().open()
    writer("commit(s, 0, 1, until='drained')")
    flip_in_pool(memory_dir, 1)
    if crashed:
        writer.kill()
    assert resumed() == 1 and whole_steps() == [0, 1]


@pytest.mark.parametrize("servers", [1, 3])
def test_a_flipped_bit_in_a_sub_transaction_fails_its_checksum(cluster, memory_dir, servers):
    (writer,) = cluster.start(servers).writers([0])
    writer("w = s.write(0)\nwith w.sub('fine', [0]) as sub: sub.put('x', content(0))\nsub.wait()")
    flip_in_pool(memory_dir, 0, cluster.folder(0).name)
    if servers == 1:
        with pytest.raises(millpond.Corrupt, match=r'step 0 of "s".*checksum'):
            writer("w.commit(); w.wait('drained')")
    else:
        writer("w.commit(); w.wait('drained')")
    assert whole_steps() == drained_steps("out", "s") == ([] if servers == 1 else [0])


def test_a_transaction_whose_step_is_lost_is_not_called_drained(puppet, memory_dir):
    writer = puppet().open(stream={"drain": "lazy"})
    writer("with store.transaction() as tx: tx.write(s, 0).put('x', content(0))\ntx.wait()")
    flip_in_pool(memory_dir, 0)
    with pytest.raises(millpond.Corrupt, match=r'step 0 of "s".*checksum'):
        writer("tx.wait('drained')")
    assert drained_steps("out", "s") == []


def test_a_damaged_ledger_keeps_the_drained_steps_usable(crash, memory_dir, capfd):
    crash()
    (ledger,) = memory_dir.glob("*/ledger")
    (start,) = struct.unpack_from("<Q", ledger.read_bytes(), 32)
    flip_bit(ledger, start + 20)
    assert resumed() == 1
    assert "ledger" in capfd.readouterr().err
    cli("clean", "out", "--force")
    assert list(memory_dir.iterdir()) == []


def assert_refused_as_newer(*commands):
    with pytest.raises(millpond.Invalid, match=r"version 2.*newer.*[Uu]pgrade"):
        resumed()
    for command in commands:
        done = cli(command, "out", check=False)
        assert done.returncode == 1 and "newer" in done.stderr, command


def test_a_directory_of_a_newer_format_is_refused_and_left_alone(drained):
    path = Path("out/.millpond/format")
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 2, "more": []}))
    before = snapshot("out")
    with pytest.raises(millpond.Invalid, match="newer"):
        whole_steps()
    assert_refused_as_newer("ls", "verify", "status", "drain", "serve")
    assert snapshot("out") == before


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def test_a_log_of_a_newer_format_is_refused_and_left_alone(crash, memory_dir):
    crash(memory="4M")
    (ledger,) = memory_dir.glob("*/ledger")
    ours = ledger.read_bytes()
    header = ours[:12] + struct.pack("<I", 2) + ours[16:48]
    newer = header + struct.pack("<I", crc32c(header)) + ours[52:]
    ledger.write_bytes(newer)

    assert_refused_as_newer("drain", "serve")
    cli("clean", "out", check=False)
    assert ledger.read_bytes() == newer and whole_steps() == [0, 1]
    ledger.write_bytes(ours)
    assert resumed() == 2
