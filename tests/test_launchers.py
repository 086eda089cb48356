"""Servers on other hosts, through a real sshd and mpirun, and host lists as people type them."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from mishaps import whole_steps
from support import ROOT, cli, drained_steps, wait_for

pytest_plugins = ["sshds"]

SIMULATE = ROOT / "tests/programs/simulate.py"
# A rank on each of the attempt's hosts, where it finds that host's server.
RANKS = f"""
size=$(wc -l < "$MILLPOND_HOSTFILE") rank=0
for host in $(cat "$MILLPOND_HOSTFILE"); do
    MILLPOND_NODE=$host PMI_RANK=$rank PMI_SIZE=$size {SIMULATE} "$@" & ranks="$ranks $!" rank=$((rank + 1))
done
for pid in $ranks; do wait $pid || failed=1; done
exit $failed
"""


def assert_nothing_is_left(hosts, memory_dir):
    wait_for(lambda: not hosts.tasks() and not hosts.launchers(), "the hosts' processes to end")
    assert not list(memory_dir.iterdir())


@pytest.mark.parametrize(
    "launcher",
    ["ssh -q", "mpirun.openmpi --mca plm_rsh_no_tree_spawn 1", "mpirun.mpich -localhost 127.0.0.1 -genvnone"],
)
def test_each_host_gets_a_server_for_the_length_of_the_program(hosts, memory_dir, launcher):
    out = "o u't $(x) \\ é!"
    flags = ["--hosts", "n[01-02],n03", "--launcher", launcher, "--copies=3"]
    status = json.loads(
        hosts.output("millpond", "run", out, *flags, "--", "millpond", "status", out, "--json")
    )
    assert sorted((it["node"], it["state"], it["memory"]) for it in status["servers"]) == [
        (host, "up", 16 << 20) for host in ("n01", "n02", "n03")
    ]
    assert_nothing_is_left(hosts, memory_dir)
    assert not list(Path(out, ".millpond").glob("run-*"))


@pytest.mark.parametrize(("spare", "before", "after"), [(0, 3, 2), (1, 2, 2)])
def test_a_job_goes_on_without_a_lost_host(hosts, memory_dir, spare, before, after):
    flags = ["--hosts=n[01-03]", "--retries=1", f"--spare={spare}"]
    job = hosts.start("millpond", "run", "out", *flags, "--", "sh", "-c", RANKS, "sh", "--stall")
    job.wait_for_output("stalled")
    assert not drained_steps("out", "s")
    hosts.lose("n01", hosts.servers()["n01"]["paths"])
    Path("give-up").touch()
    output = job.finish()
    assert [output.count(f"attempt {attempt}: ") for attempt in (0, 1)] == [before, after]
    assert "attempt 1: rank 0 on n02" in output and output.count("resumed 2") == after
    assert "going on without n01" in job.stderr and drained_steps("out", "s") == whole_steps() == [4, 5]
    assert_nothing_is_left(hosts, memory_dir)


def test_a_killed_server_starts_again_on_its_buffer_and_all_drain_when_run_is_killed(hosts, memory_dir):
    job = hosts.start(
        "millpond", "run", "out", "--hosts=n01,n02", "--copies=1", "--", "sh", "-c", RANKS, "sh", "--stall"
    )
    job.wait_for_output("stalled")
    first = hosts.servers()["n02"]
    os.kill(first["pid"], signal.SIGKILL)

    def successor():
        now = hosts.servers().get("n02")
        return now and now["state"] == "up" and now["pid"] != first["pid"] and now

    assert wait_for(successor, "a server")["paths"] == first["paths"]
    job.kill()
    assert_nothing_is_left(hosts, memory_dir)
    assert drained_steps("out", "s") == whole_steps() == [1, 2]


def test_up_leaves_servers_that_outlive_its_connections(hosts, memory_dir):
    assert "is up, served by n0" in hosts.output("millpond", "up", "out", "--hosts=n01 n02", "--servers=3")
    hosts.strike(hosts.launchers())
    assert "is already up" in hosts.output("millpond", "up", "out", "--hosts=n01")
    assert sorted(hosts.servers()) == ["n01", "n02", "n02#1"]
    hosts.output(SIMULATE)
    hosts.output("millpond", "down", "out")
    assert drained_steps("out", "s") == [4, 5]
    assert_nothing_is_left(hosts, memory_dir)


@pytest.mark.parametrize("action", [["run", "--", "touch", "ran"], ["up"]], ids=["run", "up"])
def test_what_is_missing_is_named_and_nothing_is_left_running(hosts, memory_dir, tmp_path, action):
    hosts.boot("n04", hidden=tmp_path)
    Path("file").touch()
    for flags, words in [
        (["--hosts=n01,n02,n07"], ["on n07: ", "Connection refused"]),
        (["--hosts=n01,n04"], ["on n04: ", f"does not see the store {tmp_path}/out"]),
        (["--hosts=n01,n02", "--memory-dir=file/below"], ["on n0", f"{tmp_path}/file"]),
        (["--hosts=n01", "--launcher=blaunch -z"], ['"blaunch" is not found']),
    ]:
        job = hosts.start("millpond", action[0], "out", *flags, *action[1:])
        job.finish(1)
        assert all(word in job.stderr for word in words), job.stderr
        assert not Path("ran").exists()
        assert_nothing_is_left(hosts, memory_dir)


def test_a_host_that_does_not_answer_is_given_up(hosts, memory_dir):
    hosts.pause("n02")
    job = hosts.start("millpond", "run", "out", "--hosts=n02", "--failure-timeout=0.5s", "--", "true")
    job.finish(1)
    assert "on n02: it has not answered" in job.stderr
    assert_nothing_is_left(hosts, memory_dir)


def test_this_host_needs_no_ssh(hosts):
    shown = hosts.output(
        "millpond", "run", "out", "--hosts=localhost,n01", "--", "millpond", "status", "out", "--json"
    )
    assert {server["node"] for server in json.loads(shown)["servers"]} == {os.uname().nodename, "n01"}


def test_a_host_file_as_people_write_it(hosts):
    Path("nodes").write_bytes(b"\xef\xbb\xbf# ours\r\n\r\nn02 slots=2  # new\r\n  n01\r\nn02\r\nn0[1,3]:2")
    show = 'echo $MILLPOND_HOSTS; cat "$MILLPOND_HOSTFILE"'
    shown = hosts.output("millpond", "run", "out", "--hosts=nodes", "--", "sh", "-c", show)
    assert shown.split() == ["n02,n01,n03", *["n02"] * 3, *["n01"] * 3, *["n03"] * 2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--hosts=n[04-01]", '"n[04-01]" is not a host'),
        ("--hosts=-oProxyCommand", "is not a host's name"),
        ("--hosts=n[1-999999999]", "more than 100000 hosts"),
        ("--hosts=,", "names no host"),
        ("--hosts=./absent", "cannot read the host file ./absent"),
        ("--hostfile=odd", 'line 2 of the host file odd: "slots=many"'),
        ("--launcher=srun", "srun needs a Slurm job"),
        ("--launcher=ssh", "--launcher needs --hosts"),
        ("--spare=1", "need several nodes"),
        ("--hosts=a,b --launcher=false --staging", "leaves the program none"),
        ("--servers=65", "at most 64 servers"),
    ],
)
def test_a_bad_choice_of_hosts_is_refused_before_anything_starts(flags, words):
    Path("odd").write_text("a\nb slots=many\n")
    done = cli("run", "out", *flags.split(), "--", shutil.which("true"), check=False)
    assert done.returncode == 1 and words in done.stderr and not Path("out").exists()
