"""`run --log-messages` as users meet it: its report, its streams, and the ways in which a job must end."""

import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from c.fixtures import install
from replays import processes, report
from support import cli, wait_for

pytest_plugins = ["replays"]


def test_a_deterministic_program_logs_no_message_event_and_nothing_is_left(logged, mpi, memory_dir):
    job = logged(mpi, 2, mpi.build("misfits.c"), "none")
    assert job.finish() == "number 10\n"
    figures = report(job)
    assert figures["receives"] >= 20
    assert (figures["ranks"], figures["restarts"], figures["message events"]) == (2, 0, 0)
    assert not processes() and not list(memory_dir.iterdir())
    assert [path.name for path in Path("out").iterdir()] == [".millpond"]
    assert not Path("out/.millpond/replay").exists()


@pytest.mark.parametrize("flags", [[], ["--servers=2"]], ids=["memory", "tcp"])
def test_a_rank_replays_from_the_logs_of_ranks_that_have_exited(logged, open_mpi, flags):
    job = logged(open_mpi, 2, open_mpi.build("misfits.c"), "late", flags=flags)
    assert job.finish() == "number 10\n"
    assert report(job)["restarts"] == 1


def test_make_install_builds_the_layer_so_that_a_job_compiles_nothing(logged, mpi, monkeypatch, tmp_path):
    install(f"PREFIX={tmp_path}/prefix", f"MPICC={mpi.tool('mpicc')}")
    monkeypatch.setenv("PATH", str(tmp_path / "prefix/bin"), prepend=":")
    job = logged(mpi, 2, mpi.build("misfits.c"), "late", env={"XDG_CACHE_HOME": tmp_path / "cache"})
    assert job.finish() == "number 10\n"
    assert report(job)["restarts"] == 1
    assert "compiling" not in job.stderr and not list(tmp_path.glob("cache/**/*mpi.so"))


def test_each_life_gets_the_same_input_and_prints_once(logged, mpi):
    job = logged(mpi, 2, mpi.build("misfits.c"), "input", stdin=subprocess.PIPE)
    job.popen.stdin.write(b"100 200\n")
    job.popen.stdin.close()
    assert job.finish() == "read 100\nread 200\nnumber 310\n"
    assert report(job)["restarts"] == 1


def test_a_script_is_restarted_with_its_program(logged, open_mpi):
    script = 'echo "hello from $OMPI_COMM_WORLD_RANK"; "$0" late; exit $?'
    job = logged(open_mpi, 2, "sh", "-c", script, open_mpi.build("misfits.c"))
    assert sorted(job.finish().splitlines()) == ["hello from 0", "hello from 1", "number 10"]
    assert report(job)["restarts"] == 1


@pytest.mark.parametrize(
    ("how", "status", "message"),
    [
        ("crash", 128 + signal.SIGSEGV, "rank 1 died 4 times at the same point"),
        ("abort", 7, "MPI_Abort"),
        ("status", 3, "rank 1 exited with status 3"),
        ("unfinalized", 1, "rank 1 exited without MPI_Finalize"),
        ("absent", 1, "exited without MPI_Init"),
        ("contents", 1, "as it was, but with other contents"),
        ("tag", 1, "is 4 bytes with tag 1 to rank 0, and was 4 bytes with tag 0 to rank 0"),
        ("receive", 1, "waits for a message that was never sent"),
    ],
)
def test_the_job_ends_with_the_reason(logged, mpi, memory_dir, how, status, message):
    job = logged(mpi, 2, mpi.build("misfits.c"), how)
    assert "number" not in job.finish(status)
    assert message in job.stderr
    wait_for(lambda: not processes(), "its processes to end")
    assert not list(memory_dir.iterdir())


def test_contents_need_not_be_compared(logged, open_mpi):
    job = logged(open_mpi, 2, open_mpi.build("misfits.c"), "contents", flags=["--compare=envelopes"])
    assert job.finish() == "number 10\n"


def test_sigterm_ends_the_ranks_and_restarts_none(logged, mpi, memory_dir):
    job = logged(mpi, 3, mpi.build("workers.c"), 10**9, 1000)
    job.wait_for_output("20 done")
    job.send_signal(signal.SIGTERM)
    assert job.wait() != 0
    wait_for(lambda: not processes(), "its processes to end")
    assert "starts again" not in job.stderr and not list(memory_dir.iterdir())


def test_what_a_killed_job_leaves_goes_with_its_servers_or_by_clean(logged, open_mpi, memory_dir, tmp_path):
    def sites():
        return list(memory_dir.glob("millpond-replay-*"))

    cli("up", "out", "--memory=32M")
    try:
        job = logged(open_mpi, 2, open_mpi.build("workers.c"), 10**9, 1000)
        job.wait_for_output("20 done")
        cli("clean", "out")
        (site,) = sites()
        job.kill()
        cli("clean", "another")
        shutil.copytree(site, tmp_path / "site", ignore=shutil.ignore_patterns("*.socket"))
        assert f"removed {site}" in cli("clean", "out").stdout and not sites()
        shutil.move(tmp_path / "site", site)
    finally:
        cli("down", "out")
    wait_for(lambda: not sites(), "the server to remove the logs")


def test_a_shell_that_srun_started_is_no_rank_and_the_program_keeps_its_own_variables(logged, open_mpi):
    shell = {"PMIX_RANK": 0, "SLURM_STEP_NUM_TASKS": 1, "HYDRO_MESH": "fine", "PMIN": 3}
    script = 'echo "$HYDRO_MESH $PMIN"; exec "$0" none'
    job = logged(open_mpi, 2, "sh", "-c", script, open_mpi.build("misfits.c"), env=shell)
    assert sorted(job.finish().splitlines()) == ["fine 3", "fine 3", "number 10"]
    assert report(job)["ranks"] == 2


def test_one_run_may_start_several_launchers(logged, open_mpi):
    class Twice:
        def launcher(self, size):
            return ["sh", "-c", '"$@" && "$@"', "sh", *open_mpi.launcher(size)]

    job = logged(Twice(), 2, open_mpi.build("misfits.c"), "none")
    assert job.finish() == "number 10\n" * 2
    assert report(job)["ranks"] == 4


def test_a_program_that_is_not_protected_is_pointed_out(logged, open_mpi):
    job = logged(open_mpi, 2, "true")
    job.finish()
    assert "warning: nothing was protected" in job.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--log-messages", "--mpicc=nothing"], 1, "there is no program nothing"),
        (["--log-messages", "--mpicc=false"], 1, "cannot compile the MPI layer"),
        (["--log-messages", "--message-memory=1K"], 2, "at least 1M"),
        (["--compare=envelopes"], 2, "--log-messages"),
    ],
)
def test_bad_flags_are_refused_before_a_store_is_made(words, status, message, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    refused = cli("run", "out", *words, "--", "true", check=False)
    assert refused.returncode == status and message in refused.stderr
    assert not Path("out").exists()
