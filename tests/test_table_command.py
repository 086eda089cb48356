"""What the command says of tables, and does to them."""

import json
from pathlib import Path

import millpond
from support import cli


def fill(name="atoms"):
    with millpond.open("out") as store:
        table = store.table(name, key=int, indexes={"energy": float})
        table.put_many(range(100), [b"argon"] * 100, index={"energy": [1.5] * 100})


def test_ls_shows_a_table_as_it_drained():
    fill()
    listed = {"key": "int64", "indexes": ["energy"], "drained_records": 100, "drained_bytes": 500}
    assert json.loads(cli("ls", "out", "--json").stdout) == [{"kind": "table", "name": "atoms", **listed}]
    assert cli("ls", "out", "atoms.db").stdout.splitlines()[1].split()[:3] == ["atoms", "int64", "100"]
    assert "atoms" in cli("ls", "out", "atom", check=False).stderr


def test_verify_finds_a_changed_value():
    fill()
    assert "1 table" in cli("verify", "out").stdout
    file = Path("out/atoms.db")
    file.chmod(0o644)
    file.write_bytes(file.read_bytes().replace(b"argon", b"xenon"))
    verified = cli("verify", "out", check=False)
    assert verified.returncode == 1
    assert 'the table "atoms" is damaged' in verified.stdout


def test_rm_tells_a_table_from_a_stream_of_its_name():
    fill()
    fill("other")
    with millpond.open("out") as store, store.stream("atoms").write(0) as step:
        step.put("x", [1, 2])
    assert 'the table "atoms"' in cli("rm", "out", "atoms.db").stdout
    assert 'the table "other"' in cli("rm", "out", "other").stdout
    assert not list(Path("out").glob("*.db"))
    with millpond.open("out") as store:
        assert (store.tables(), store.streams()) == ([], ["atoms"])
        assert store.table("atoms", key=str).first() is None


def test_clean_keeps_a_buffer_with_writes_to_a_table(python):
    writer = python("""
        import millpond, os, signal
        table = millpond.open("out").table("atoms", key=int)
        table.put(1, b"kept")
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    writer.wait()
    cleaned = cli("clean", "out", check=False)
    assert cleaned.returncode == 1
    assert "with writes to 1 table" in cleaned.stdout
    cli("drain", "out")
    assert millpond.open("out", mode="r").table("atoms").get(1) == b"kept"
