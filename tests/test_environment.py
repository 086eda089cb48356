"""Paths, permissions, and what earlier runs and other users have left."""

import os
import shutil
import stat
from pathlib import Path

import pytest

import millpond
from mishaps import (
    IS_ROOT,
    OWN_MOUNTS,
    UNPRIVILEGED,
    checked,
    commit,
    host_pid,
    resumed,
    sh,
    snapshot,
    status,
    whole_steps,
)
from support import cli, drained_steps, wait_for

pytest_plugins = ["puppets"]


def test_every_spelling_of_a_path_is_the_same_store(puppet, tmp_path, memory_dir):
    Path("real/deep").mkdir(parents=True)
    Path("link").symlink_to("real")
    Path("down").symlink_to("real/deep")
    Path("last").symlink_to("real/out")
    spellings = ["link/out", "real/out/", "./real//deep/../out", "down/../out", "last", tmp_path / "real/out"]
    writers = [puppet().open(path, {"drain": "lazy"}) for path in spellings[:1]]
    writers[0]("commit(s, 0)")
    for number, path in enumerate(spellings[1:], 1):
        with millpond.open(path) as store:
            commit(store.stream("s"), number)
        assert host_pid(path) == writers[0].pid
    assert len(list(memory_dir.iterdir())) == 1
    writers[0].kill()
    assert resumed("last") == 5 and drained_steps("real/out", "s") == list(range(6))


@pytest.mark.parametrize("name", ["my résultats/雪 run", "-o $(x) 'a\" *\n;", os.fsdecode(b"latin \xe9")])
def test_odd_characters_in_paths(crash, tmp_path, memory_dir, name):
    path, buffers = tmp_path / name, str(memory_dir / name.encode(errors="replace").decode())
    crash(path, memory_dir=buffers)
    cli("drain", path, "--memory-dir", buffers)
    cli("verify", path)
    assert whole_steps(path) == drained_steps(path, "s") == [0, 1, 2]
    assert os.listdir(buffers) == []


def test_a_chdir_after_open_changes_nothing(tmp_path, memory_dir, monkeypatch):
    Path("elsewhere").mkdir()
    Path("buffers").symlink_to(memory_dir)
    with millpond.open("out", memory_dir="buffers") as store:
        reader = millpond.open("out", mode="r", memory_dir="buffers")
        monkeypatch.chdir("elsewhere")
        commit(store.stream("s", drain="lazy"), 0)
        assert checked(reader.stream("s")[0]) == 0 and any(memory_dir.iterdir())
    assert checked(reader.stream("s")[0]) == 0
    reader.close()
    assert os.listdir() == [] and whole_steps(tmp_path / "out") == [0]


def test_very_long_paths(puppet, tmp_path, memory_dir):
    deep = Path(*["d" * 200] * 12)
    options = {"path": tmp_path / deep, "memory_dir": str(memory_dir / deep)}
    host, guest = (puppet().open(group="job", rank=rank, size=2, **options) for rank in range(2))
    host("w = vote(s, 0)")
    guest("commit(s, 0)")
    host.kill()
    guest("store.close()")
    assert whole_steps(tmp_path / deep) == [0] and os.listdir(memory_dir / deep) == []


@pytest.mark.parametrize("path", ["file", "file/out"])
def test_a_file_where_the_directory_belongs(path):
    Path("file").write_text("mine")
    with pytest.raises(millpond.Error, match=r"file.*directory"):
        millpond.open(path)
    assert Path("file").read_text() == "mine"


def test_a_dead_server_of_this_node_is_replaced_without_waiting(crash, capfd):
    crash()
    assert status()["servers"] == []
    assert resumed(failure_timeout="1h") == 2
    assert capfd.readouterr().err == ""


def test_a_dead_server_of_another_node_is_replaced_and_its_buffer_never_adopted(crash, memory_dir, capfd):
    crash(node="a", failure_timeout=1)
    assert whole_steps() == [0, 1]
    with millpond.open("out", node="b", failure_timeout=1) as store:
        stream = store.stream("s")
        assert checked(stream.resume()) == 1
        assert "lost" in capfd.readouterr().err
        with stream.write(2) as w:
            w.put("from b", 1)

    # Back on the first node, its step 2 belongs to a history that has been left.
    with millpond.open("out", node="a") as store:
        assert list(store.stream("s").resume()) == ["from b"]
    assert "millpond clean" in capfd.readouterr().err
    assert cli("clean", "out", "--node", "a", check=False).returncode == 1 and any(memory_dir.iterdir())
    cli("clean", "out", "--node", "a", "--force")
    assert list(memory_dir.iterdir()) == []


def test_a_clean_close_on_another_node_makes_nobody_wait():
    with millpond.open("out", node="a") as store:
        commit(store.stream("s"), 0)
    assert resumed(node="b", failure_timeout="1h") == 0


def test_a_newcomer_with_a_short_failure_timeout_leaves_a_live_server_in_office(puppet):
    host = puppet().open(node="n07")
    host("commit(s, 0)")
    with millpond.open("out", node="n08", failure_timeout=0.5) as store:
        commit(store.stream("other"), 0)
        assert checked(store.stream("s")[0]) == 0
    host("commit(s, 1); store.close()")
    assert whole_steps() == [0, 1]


def test_a_run_with_another_memory_dir_finds_the_buffer(crash, memory_dir):
    crash(memory_dir=str(memory_dir / "first"))
    assert resumed(memory_dir=memory_dir / "second") == 2
    assert list(memory_dir.glob("*/*")) == []


def test_a_copy_of_a_live_directory_never_reaches_the_originals_server(puppet):
    original = puppet().open(stream={"drain": "lazy"}, failure_timeout=1)
    original("commit(s, 0); store.drain(); commit(s, 1)")
    # Stopped, it renames nothing under cp's hands.
    original.stop()
    sh("cp -a out copy")
    original.wake()

    assert whole_steps("copy") == [0] and status("copy")["servers"] == []
    with millpond.open("copy", failure_timeout=1) as store:
        assert checked(store.stream("s").resume()) == 0
        commit(store.stream("s"), 7)
        assert (host_pid("copy"), host_pid("out")) == (os.getpid(), original.pid)
    original("commit(s, 2); store.close()")
    assert (whole_steps("out"), whole_steps("copy")) == ([0, 1, 2], [0, 7])


def test_a_directory_that_was_closed_can_be_moved():
    with millpond.open("out") as store:
        commit(store.stream("s"), 0)
    os.rename("out", "moved")
    assert resumed("moved", failure_timeout="1h") == 0


def test_rm_rf_after_a_crash_starts_afresh(crash, memory_dir):
    crash()
    shutil.rmtree("out")
    with millpond.open("out", failure_timeout="1h") as store:
        assert store.streams() == []
        stream = store.stream("s")
        assert stream.resume() is None and stream.options["drain"] == "eager"
        commit(stream, 0)
    assert whole_steps() == drained_steps("out", "s") == [0]
    cli("clean", "out", "--force")
    assert list(memory_dir.iterdir()) == []


def test_rm_rf_under_a_running_job_is_an_error_and_spares_the_next(puppet):
    old = puppet().open(stream={"drain": "lazy"})
    old("commit(s, 0, until='drained'); commit(s, 1)")
    old.stop()
    shutil.rmtree("out")
    with millpond.open("out") as store:
        commit(store.stream("s"), 5, until="drained")
        old.wake()
        with pytest.raises(millpond.Error, match=r"out|the directory was removed"):
            old("store.close()")
    assert whole_steps() == drained_steps("out", "s") == [5]


def test_a_writer_whose_store_was_replaced_never_joins_the_new_stores_server(puppet):
    old = puppet().open(stream={"drain": "lazy"}, failure_timeout=2)
    old("commit(s, 0, until='drained')")
    tasks = Path(f"/proc/{old.pid}/task").iterdir()
    (server,) = (task for task in tasks if (task / "comm").read_text() == "millpond-server\n")
    old.stop()
    shutil.rmtree("out")
    with millpond.open("out") as store:
        commit(store.stream("s"), 5, until="drained")
        old.wake()
        wait_for(lambda: not server.exists(), "its server's end")
        with pytest.raises(millpond.Error, match="out was removed or replaced"):
            old("commit(s, 1)")
    assert whole_steps() == [5]


@pytest.fixture
def give_away(memory_dir):
    """Makes the one buffer another user's. Only root can; for others, a folder that they cannot open."""

    def give_away():
        (folder,) = memory_dir.iterdir()
        before = snapshot(folder)
        if IS_ROOT:
            for path in folder, *before:
                os.chown(path, 4242, 4242)
        else:
            folder.chmod(0)

        def is_untouched():
            folder.chmod(0o700)
            return snapshot(folder) == before

        return is_untouched

    yield give_away
    for folder in memory_dir.iterdir():
        folder.chmod(0o700)


@pytest.mark.parametrize("directory", ["kept", "removed"])
def test_another_users_leftovers_are_neither_in_the_way_nor_touched(crash, give_away, directory):
    crash(prefix=["unshare", "--map-user=4242"], memory="4M", failure_timeout=1)
    is_untouched = give_away()
    if directory == "removed":
        shutil.rmtree("out")
    with millpond.open("out", failure_timeout=1) as store:
        last = store.stream("s").resume()
        assert (last and checked(last)) == {"kept": 1, "removed": None}[directory]
        commit(store.stream("s"), 2)
    assert status()["leftovers"] == []
    cli("clean", "out", "--force")
    assert whole_steps()[-1] == 2 and is_untouched()


def test_another_users_folder_under_our_name_is_refused(crash, give_away, memory_dir):
    crash(memory="4M", failure_timeout=1)
    is_untouched = give_away()
    with pytest.raises(millpond.Denied, match=f"{memory_dir}.*memory_dir"):
        resumed(failure_timeout=1)
    assert whole_steps() == [0, 1]
    assert resumed(failure_timeout=1, memory_dir=memory_dir / "mine") == 1
    assert is_untouched()


@pytest.mark.parametrize("umask", [0, 0o077])
def test_node_local_files_are_private_whatever_the_umask(puppet, memory_dir, umask):
    writer = puppet()
    writer(f"os.umask({umask})")
    writer.open()("commit(s, 0, until='drained')")
    (folder,) = memory_dir.iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    modes = {path.name.split("-")[0]: stat.S_IMODE(path.lstat().st_mode) for path in folder.iterdir()}
    assert modes == dict.fromkeys(["lock", "ledger", "pool", "socket"], 0o600)
    # What is drained is the user's to share.
    assert stat.S_IMODE(Path("out/s/0/x/c.0").stat().st_mode) == 0o666 & ~umask
    assert writer("os.umask(0)") == umask


@pytest.mark.parametrize("crashed", [False, True], ids=["closed", "crashed"])
@pytest.mark.parametrize(
    ("prefix", "protect"),
    [
        (UNPRIVILEGED, "chmod -R a-w out"),
        (OWN_MOUNTS, "mount --bind out out && mount -o remount,bind,ro out"),
    ],
    ids=["modes", "mount"],
)
def test_a_read_only_directory_can_be_read_and_refuses_writes(crash, puppet, prefix, protect, crashed):
    crash(prefix=prefix)
    if not crashed:
        puppet(*prefix)("cli('drain', 'out')")
    steps = [0, 1] if crashed else [0, 1, 2]
    user = puppet(*prefix)
    user(f"sh({protect!r})")
    before = snapshot("out")

    assert user("whole_steps()") == steps
    user("for command in 'ls', 'verify', 'status': cli(command, 'out')")
    assert user("checked(millpond.open('out', mode='r').stream('s').resume())") == steps[-1]
    if not crashed:
        assert user("checked(millpond.open('out').stream('s').latest())") == 2
    for source in "commit(millpond.open('out').stream('s'), 9)", "millpond.open('out/new')":
        with pytest.raises(millpond.Denied, match="out"):
            user(source)
    assert snapshot("out") == before

    sh("chmod -R u+w out")
    assert puppet(*prefix)("resumed()") == 2
