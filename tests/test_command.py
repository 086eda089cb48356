"""The `millpond` command, with real servers and real signals."""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import millpond
from support import cli, drained_steps, listed_steps, process_stat, wait_for

# Commits the next step of a stream that drains only when it must, then runs its argument.
WRITER = """
import os, signal, sys, time
import millpond, numpy as np
store = millpond.open("out")
heat = store.stream("heat", drain="lazy")
n = last.number + 1 if (last := heat.resume()) else 0
with heat.write(n) as w:
    w.put("T", np.full(1000, n))
w.wait()
attempt = int(os.environ.get("MILLPOND_ATTEMPT", -1))
print("committed", n, flush=True)
exec(sys.argv[1])
store.close()
"""
DIE = "os.kill(os.getpid(), signal.SIGKILL)"
KILL_SERVER = """
from support import cli, wait_for
import json
servers = lambda: json.loads(cli("status", "out", "--json").stdout)["servers"]
assert not servers()[0]["embedded"]
pid = servers()[0]["pid"]
os.kill(pid, signal.SIGKILL)
wait_for(lambda: all(server["pid"] != pid for server in servers()))
"""


def writer(then="pass"):
    return [sys.executable, "-c", WRITER, then]


def status():
    return json.loads(cli("status", "out", "--json").stdout)


def has_ended(pid):
    try:
        return process_stat(pid)[0] in "ZX"
    except OSError:
        return True


def write_steps(stream, numbers, elements=1000):
    with millpond.open("out") as store:
        for n in numbers:
            with store.stream(stream).write(n) as w:
                w.put("T", np.arange(elements) + n, dims=("x",))


@pytest.fixture(autouse=True)
def end_detached_servers(memory_dir, tmp_path, monkeypatch):
    """A launched server has a session of its own, so `spawn` does not end it."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    yield
    done = cli("status", tmp_path / "out", "--json", check=False)
    for server in json.loads(done.stdout)["servers"] if done.returncode == 0 else []:
        if not server["embedded"]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(server["pid"], signal.SIGKILL)


def test_up_keeps_steps_in_the_buffer_until_down(spawn, memory_dir):
    assert "is up" in cli("up", "out", "--servers", 1, "--memory", "8M").stdout
    assert "already up" in cli("up", "out").stdout
    spawn(writer()).finish()
    (server,) = status()["servers"]
    assert (server["state"], server["embedded"], server["memory"]) == ("up", False, 8 << 20)
    assert [Path(path).parent for path in server["paths"]] == [memory_dir]
    assert status()["undrained_bytes"] == 8000
    assert f"process {server['pid']}" in cli("status", "out").stdout
    assert not listed_steps("out", "heat")[0]["drained"]
    cli("verify", "out")

    cli("down", "out")
    assert drained_steps("out", "heat") == [0]
    assert status()["servers"] == [] and os.listdir(memory_dir) == []
    wait_for(lambda: has_ended(server["pid"]), "the server to exit")
    assert "no server" in cli("down", "out").stdout


def test_ups_that_race_start_one_server(spawn):
    said = [process.finish() for process in [spawn(["millpond", "up", "out"]) for _ in range(4)]]
    assert sum("already" not in text for text in said) == 1, said


@pytest.mark.parametrize("command", ["up out", "run out -- true"])
def test_a_server_keeps_no_pipeline_open(spawn, command):
    spawn(["sh", "-c", f"millpond {command} 2>&1 7>&1 | cat"]).finish()


@pytest.mark.parametrize("command", [["up", "out"], ["serve", "out"], ["run", "out"]])
def test_start_up_errors_and_warnings_reach_the_user(spawn, command):
    program = ["--", "touch", "ran"] if command[0] == "run" else []
    process = spawn(["millpond", *command, "--memory", "900T", *program], env={"MILLPOND_MEMROY": 1})
    process.finish(1)
    assert process.stderr.count("does not fit") == 1
    assert process.stderr.count("MILLPOND_MEMROY is not a setting") == 1
    assert not Path("ran").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_drains_and_stops_serve(spawn, memory_dir, number):
    server = spawn(["millpond", "serve", "out"])
    server.wait_for_output("serving")
    spawn(writer()).finish()
    server.send_signal(number)
    server.finish()
    assert drained_steps("out", "heat") == [0] and os.listdir(memory_dir) == []


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -9 $$"], 137),
        (["no-such-program"], 127),
        (["/"], 126),
    ],
)
def test_run_exits_as_its_program_did(memory_dir, program, expected):
    assert cli("run", "out", "--retries", 1, "--", *program, check=False).returncode == expected
    assert os.listdir(memory_dir) == []


def test_run_passes_on_its_flags_and_arguments_unchanged():
    script = 'echo "$MILLPOND_ATTEMPT|$MILLPOND_MEMORY|$MILLPOND_MEMORY_DIR|$1"'
    flags = ["--memory", "4 MiB", "--memory-dir", "fast é"]
    done = cli("run", ".", *flags, "--", "sh", "-c", script, "sh", "--retries $x")
    assert done.stdout == f"0|4 MiB|{Path.cwd()}/fast é|--retries $x\n"


def test_retries_resume_from_the_buffer_and_followers_wait_for_them(python, memory_dir):
    cli("up", "out")
    follower = python("""
        import millpond
        steps = millpond.open("out", mode="r").stream("heat").follow()
        print("following")
        print([step.number for step in steps])
    """)
    follower.wait_for_output("following")
    done = cli("run", "out", "--retries", 5, "--", *writer(f"if attempt < 2: {DIE}"))
    assert done.stdout.split() == ["committed", "0", "committed", "1", "committed", "2"]
    assert "retry 2 of 5" in done.stderr
    assert "[0, 1, 2]" in follower.finish()
    # The server was not run's own, so it is drained and still up.
    assert drained_steps("out", "heat") == [0, 1, 2] and len(status()["servers"]) == 1


def test_the_last_failure_is_the_status_and_its_steps_are_drained(memory_dir):
    done = cli("run", "out", "--retries", 1, "--", *writer(DIE), check=False)
    assert done.returncode == 137
    assert drained_steps("out", "heat") == [0, 1] and os.listdir(memory_dir) == []


def test_run_replaces_a_server_that_died(memory_dir):
    done = cli("run", "out", "--retries", 1, "--", *writer(KILL_SERVER + DIE), check=False)
    assert done.returncode == 137 and "the server died" in done.stderr
    assert drained_steps("out", "heat") == [0, 1] and os.listdir(memory_dir) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_and_ends_the_retries(spawn, memory_dir, number):
    then = f"signal.signal({int(number)}, lambda *_: os._exit(42)); print('waiting', flush=True)"
    then += "\nwhile True: time.sleep(0.01)"
    run = spawn(["millpond", "run", "out", "--retries", 3, "--", *writer(then)])
    run.wait_for_output("waiting")
    run.send_signal(number)
    assert run.finish(42).count("committed") == 1
    assert drained_steps("out", "heat") == [0] and os.listdir(memory_dir) == []


def test_the_server_of_a_killed_run_drains_and_stops(spawn, memory_dir):
    run = spawn(["millpond", "run", "out", "--", *writer("signal.pause()")])
    run.wait_for_output("committed")
    (server,) = status()["servers"]
    run.kill()
    wait_for(lambda: has_ended(server["pid"]), "the server to exit")
    assert drained_steps("out", "heat") == [0] and os.listdir(memory_dir) == []


def test_a_failed_drain_fails_run_and_can_be_finished_later(memory_dir):
    in_the_way = """
import shutil
store.drain()
shutil.rmtree("out/heat")
open("out/heat", "w").close()
with heat.write(1) as w:
    w.put("T", 1)
w.wait()
os._exit(0)
"""
    done = cli("run", "out", "--", *writer(in_the_way), check=False)
    assert done.returncode == 1 and "heat" in done.stderr
    os.remove("out/heat")
    cli("drain", "out")
    assert 1 in drained_steps("out", "heat") and os.listdir(memory_dir) == []


@pytest.mark.parametrize("command", ["drain", "down"])
def test_a_buffer_left_by_a_crash_is_adopted(spawn, memory_dir, command):
    spawn(writer(DIE)).finish(-signal.SIGKILL)
    assert status()["undrained_bytes"] == 8000
    assert "leftover" in cli("status", "out").stdout
    cli(command, "out")
    assert drained_steps("out", "heat") == [0] and os.listdir(memory_dir) == []


@pytest.mark.parametrize("directory_is_gone", [False, True])
def test_clean_needs_force_to_lose_steps(spawn, memory_dir, directory_is_gone):
    spawn(writer(DIE)).finish(-signal.SIGKILL)
    if directory_is_gone:
        shutil.rmtree("out")
    refused = cli("clean", "out", check=False)
    assert refused.returncode == 1 and "--force" in refused.stderr and os.listdir(memory_dir)
    assert "removed" in cli("clean", "out", "--force").stdout
    assert os.listdir(memory_dir) == []
    assert "nothing" in cli("clean", "out").stdout


def test_clean_spares_a_buffer_in_use(spawn):
    cli("up", "out")
    spawn(writer()).finish()
    assert "in use" in cli("clean", "out", "--force").stdout
    cli("down", "out")
    assert drained_steps("out", "heat") == [0]


def test_ls_and_rm():
    write_steps("heat", [10, 20, 30])
    write_steps("é probes", [1])
    assert [line.split() for line in cli("ls", "out").stdout.splitlines()[1:]] == [
        ["heat", "3", "10", "30", "23.4", "KiB", "0", "all", "closed"],
        ["é", "probes", "1", "1", "1", "7.8", "KiB", "0", "all", "closed"],
    ]
    assert cli("ls", "out", "heat").stdout.splitlines()[-1].split() == ["T", "int64", "1000", "x"]
    cli("rm", "out", "heat", 20)
    assert list(listed_steps("out", "heat")) == drained_steps("out", "heat") == [10, 30]
    cli("rm", "out", "é probes")
    assert [stream["name"] for stream in json.loads(cli("ls", "out", "--json").stdout)] == ["heat"]
    assert not Path("out/é probes").exists()


@pytest.mark.parametrize("harm", ["truncated", "flipped", "missing"])
def test_ls_and_verify_name_a_damaged_chunk(harm):
    write_steps("heat", [1, 2, 3])
    assert "no damage" in cli("verify", "out").stdout
    (chunk,) = (path for path in Path("out/heat/2/T").rglob("*") if path.name != "zarr.json")
    before, data = chunk.stat(), bytearray(chunk.read_bytes())
    data[100] ^= harm == "flipped"
    chunk.write_bytes(data[:-9] if harm == "truncated" else data)
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    if harm == "missing":
        chunk.unlink()

    verified = cli("verify", "out", check=False)
    assert verified.returncode == 1
    for said in verified.stdout, cli("ls", "out").stdout, cli("ls", "out", "heat").stdout:
        assert 'step 2 of "heat" is damaged' in said and str(chunk) in said
    assert [n for n, step in listed_steps("out", "heat").items() if step["damage"]] == [2]


def test_ls_says_which_steps_it_did_not_read():
    write_steps("heat", [1, 2, 3], elements=12 << 20)
    assert [step["verified"] for step in listed_steps("out", "heat").values()] == [False, True, True]
    assert "1 step not read" in cli("ls", "out").stdout


def test_a_closed_stdout_is_no_failure(python):
    write_steps("heat", [1])
    process = python("""
        import os
        reading, writing = os.pipe()
        os.close(reading)
        os.dup2(writing, 1)
        os.execvp("millpond", ["millpond", "ls", "out", "heat"])
    """)
    process.finish()
    assert process.stderr == ""


@pytest.mark.parametrize(
    ("args", "expected", "named"),
    [
        ("up out --servers 0", 2, "--servers"),
        ("up out --memory lots", 2, "not a size"),
        ("up out --memroy 1G", 2, "--memory"),
        ("run out", 2, "<CMD>"),
        ("ls nowhere", 1, "nowhere"),
        ("verify nowhere", 1, "nowhere"),
        ("drain nowhere", 1, "nowhere"),
        ("ls out haet", 1, "haet"),
        ("verify out haet", 1, "haet"),
        ("rm out haet", 1, "haet"),
        ("rm out heat 9", 1, "9"),
        ("rm out ..", 1, ".."),
    ],
)
def test_mistakes_are_named_and_change_nothing(args, expected, named):
    write_steps("heat", [1])
    done = cli(*args.split(), check=False)
    assert done.returncode == expected and named in done.stderr
    assert os.listdir() == ["out"] and drained_steps("out", "heat") == [1]
