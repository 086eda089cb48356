"""`millpond run --posix` and `stage`: finding the library, carrying it to the program, and the warnings."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from importlib import resources
from pathlib import Path

import pytest

import millpond
from c.fixtures import output_of
from manual import blocks
from mishaps import OWN_MOUNTS, status
from networks import Network
from posix_runs import buffered_files, contents
from support import ROOT, before_summary, cli, wait_for

pytest_plugins = ["c.fixtures", "posix_runs"]

LIBRARY = "libmillpond_posix.so"
# Copies a file, and prints the library's path and what a program without it sees.
PROBE = 'cp /etc/passwd "$0/copy" && echo "$LD_PRELOAD" && env -u LD_PRELOAD ls "$0"'


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


def loaded_from(command, store):
    """The library's path in a run of `command` that is seen to buffer a file."""
    run = [command, "run", store, "--posix", "--drain=lazy", "--", "sh", "-c", PROBE, store]
    library, *seen = output_of(*run).splitlines()
    assert seen == []
    assert Path(store, "copy").read_bytes() == Path("/etc/passwd").read_bytes()
    return Path(library)


def relocated(prefix, folder):
    for part in ("bin/millpond", f"lib/{LIBRARY}"):
        Path(folder, part).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(prefix / part, Path(folder, part))
    return Path(folder, "bin/millpond").absolute()


def test_the_python_package_has_the_library():
    assert loaded_from("millpond", "out").read_bytes() == (resources.files(millpond) / LIBRARY).read_bytes()


def test_the_command_finds_the_library_in_its_prefix_or_beside_itself(prefix, tmp_path):
    command = relocated(prefix, "prefix")
    Path("link").symlink_to(command)
    assert loaded_from("./link", "first") == tmp_path / "prefix/lib" / LIBRARY
    beside = (tmp_path / "prefix/lib" / LIBRARY).rename(command.with_name(LIBRARY))
    assert loaded_from(command, "second") == beside
    beside.unlink()
    failed = subprocess.run([command, "run", "out", "--posix", "--", "true"], capture_output=True, text=True)
    assert failed.returncode == 1
    assert f"{LIBRARY} is not at {beside} or {tmp_path}/prefix/lib/{LIBRARY}" in failed.stderr
    assert not Path("out").exists()


def test_paths_that_ld_preload_cannot_hold(prefix, cache, tmp_path, monkeypatch):
    command = relocated(prefix, "a: $LIB")
    copy = loaded_from(command, "out")
    assert copy.is_relative_to(tmp_path / "out/.millpond/preload")
    copy.write_bytes(b"damaged")
    Path("out/copy").unlink()
    assert loaded_from(command, "out") == copy
    assert loaded_from(command, "my runs: 'été'").is_relative_to(cache)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    failed = subprocess.run([command, "run", "a b", "--posix", "--", "true"], capture_output=True, text=True)
    assert (failed.returncode, "set XDG_CACHE_HOME to a folder" in failed.stderr) == (1, True)


def test_a_store_that_is_named_by_a_link():
    Path("real").mkdir()
    Path("link").symlink_to("real")
    loaded_from("millpond", "link")


def test_the_users_preload_is_kept_and_the_servers_have_only_that(script):
    text = 'echo "$LD_PRELOAD"; millpond up ../inner; cp /etc/passwd .; pause here; millpond down ../inner'
    job = script(text, env={"LD_PRELOAD": "libanl.so.1 libutil.so.1"})
    try:
        job.wait_for_output("paused here")
        assert re.match(rf"libanl.so.1:libutil.so.1:/\S+/{LIBRARY}\n", job.stdout)
        for store in ("out", "inner"):
            maps = Path(f"/proc/{status(store)['servers'][0]['pid']}/maps").read_text()
            assert ("libanl" in maps, LIBRARY in maps) == (True, False)
    finally:
        job.send_line()
        job.finish()
    assert before_summary(job.stderr) == ""


def test_patterns_choose_what_is_buffered_and_ls_and_status_show_it(script):
    names = ["a.dat", "a.log", "skip.dat", "runs/1/b.log", "runs/1/tmp/c.dat"]
    text = f"mkdir -p runs/1/tmp; for name in {' '.join(names)}; do cp /etc/passwd $name; done; pause here"
    flags = ["--include=*.dat", "--include=runs/*/*.log", "--exclude=skip.*", "--exclude=tmp"]
    job = script(text, *flags, "--drain=lazy")
    job.wait_for_output("paused here")
    assert sorted(contents("out")) == ["a.log", "runs/1/tmp/c.dat", "skip.dat"]
    size = os.path.getsize("/etc/passwd")
    assert buffered_files() == {
        name: {"kind": "file", "name": name, "bytes": size, "writing": False, "drained": False}
        for name in ("a.dat", "runs/1/b.log")
    }
    assert re.search(r"^FILE +SIZE +STATE\na\.dat +\S+ \S+ +undrained\n", cli("ls", "out").stdout)
    assert status()["servers"][0]["files_written"] == 2
    assert "2 opened to write" in cli("status", "out").stdout
    job.send_line()
    job.finish()
    assert sorted(contents("out")) == sorted(names)
    assert buffered_files() == {}


def test_a_file_that_whole_matches_does_not_outlive_its_writer(script):
    text = (
        "mkfifo ../pipe; exec 3<> ../pipe; tee -a log state < ../pipe & echo line >&3; pause here; kill -9 $!"
    )
    job = script(text, "--whole=st*")
    job.wait_for_output("paused here")
    wait_for(lambda: "log" in contents("out") and Path("out/log").read_text() == "line\n", "the log to grow")
    assert buffered_files()["state"]["writing"]
    job.send_line()
    job.finish()
    assert list(contents("out")) == ["log"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--include=a"], "--posix"),
        (["--drain=lazy"], "--posix"),
        (["--posix", "--drain=never"], "eager, lazy"),
        (["--posix", "--whole=a\nb"], "cannot hold a line break"),
        *((["--posix", f"--exclude={bad}"], "would match nothing") for bad in ("", "/a", "a/", "./a")),
    ],
)
def test_wrong_flags(out, flags, message):
    failed = cli("run", out, *flags, "--", "true", check=False)
    assert (failed.returncode, message in failed.stderr) == (2, True)
    assert not out.exists()


def test_it_warns_of_a_static_program_and_when_nothing_was_buffered(out):
    Path("main.c").write_text('#include <stdio.h>\nint main(void) { return !fopen("out/made", "w"); }\n')
    output_of("cc", "main.c", "-o", "dynamic")
    output_of("cc", "main.c", "-o", "static", "-static")
    assert before_summary(cli("run", out, "--posix", "--", "./dynamic").stderr) == ""
    for launcher in ([], ["env"]):
        said = cli("run", out, "--posix", "--", *launcher, "./static").stderr
        static, unused = before_summary(said).splitlines()
        assert "warning: ./static is statically linked" in static
        assert "warning: nothing was buffered" in unused


def test_the_warning_counts_only_this_runs_files(spawn, out):
    spawn(["millpond", "serve", out]).wait_for_output("serving")
    assert before_summary(cli("run", out, "--posix", "--", "cp", "/etc/passwd", out).stderr) == ""
    assert "nothing was buffered" in cli("run", out, "--posix", "--", "cat", out / "passwd").stderr


@pytest.mark.parametrize("by_list", [False, True], ids=["-x", "mca_base_env_list"])
def test_open_mpi_carries_the_library_to_a_host_where_it_is_not_installed(
    spawn, mpi_variables, prefix, tmp_path, by_list
):
    network = Network(spawn, 2)
    with tempfile.TemporaryDirectory(prefix="test-prefix-", dir="/dev/shm") as folder:
        # As ssh would, this passes on no variable.
        login = f'mount -t tmpfs none {folder} && exec env -i PATH="$PATH" MILLPOND_NODE=far sh -c "$*"'
        words = shlex.join([*network.on(1), *OWN_MOUNTS, "sh", "-c", login, "-"])
        Path("agent").write_text(f'#!/bin/sh\nshift\nexec {words} "$@"\n')
        Path("agent").chmod(0o755)
        variables = mpi_variables | {
            "OMPI_MCA_oob_tcp_if_include": "eth0",
            "OWN": "kept",
            "MILLPOND_NODE": "near",
        }
        variables |= {"OMPI_MCA_plm_rsh_agent": tmp_path / "agent"}
        variables |= {"OMPI_MCA_mca_base_env_list": "OWN"} if by_list else {}
        rank = "cp /etc/passwd out/copy; cp out/copy out/b.log; echo $MILLPOND_NODE $MILLPOND_ATTEMPT $OWN"
        mpirun = ["mpirun", "--host", "10.9.0.2", *([] if by_list else ["-x", "OWN"]), "sh", "-ec", rank]
        flags = ["--posix", "--drain=lazy", "--listen=eth0", "--exclude=a;b,c", "--exclude=*.log"]
        text = f"{shlex.join(mpirun)} && env -u LD_PRELOAD ls out"
        run = [relocated(prefix, folder), "run", "out", *flags, "--", "sh", "-c", text]
        job = spawn([*network.on(0), *run], env=variables)
        assert job.finish() == "far 0 kept\nb.log\n"
    assert Path("out/copy").read_bytes() == Path("out/b.log").read_bytes() == Path("/etc/passwd").read_bytes()


def test_staged_files_are_read_from_the_buffer(spawn, script, out):
    inputs = {"mesh": os.urandom(3 << 20), "tables/deep/a": b"a" * 1024, "tables/b": b"b" * 1024}
    for name, data in inputs.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(data)
    millpond.open(out).close()
    assert "millpond up" in cli("stage", out, "mesh", check=False).stderr
    spawn(["millpond", "serve", out]).wait_for_output("serving")
    for wrong in ("missing", "/etc/passwd"):
        failed = cli("stage", out, wrong, check=False)
        assert (failed.returncode, wrong in failed.stderr) == (1, True)
    assert cli("stage", out, "mesh", out / "tables").stdout.startswith("staged 3 files (3")
    assert {name: file["drained"] for name, file in buffered_files().items()} == dict.fromkeys(inputs, True)
    assert status()["servers"][0]["memory_used"] >= 3 << 20
    script("cp mesh ../seen").finish()
    assert Path("seen").read_bytes() == inputs["mesh"]


def test_the_manuals_commands_run(spawn, mpi_variables):
    melt = (ROOT / "examples/lammps/in.melt").read_text()
    Path("in.first").write_text(f"{melt}\nrestart 5 restart.*\nrun 10\n")
    Path("in.again").write_text("read_restart ${from}\nfix motion all nve\nrestart 5 restart.*\nrun 10\n")
    Path("inputs").mkdir()
    Path("inputs/table").write_text("1 2 3\n")
    variables = mpi_variables | {"OMPI_MCA_rmaps_base_oversubscribe": 1}
    try:
        job = spawn(["sh", "-ec", "\n".join(blocks("docs/posix.md", "sh"))], env=variables)
        job.finish()
    finally:
        cli("down", ".")
    assert not re.search("millpond: (?!draining: |.* committed, )", job.stderr)
    assert Path("restart.20").stat().st_size == Path("restart.5").stat().st_size
