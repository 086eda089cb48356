"""`millpond run` and `up` in Slurm jobs. The scripts of docs/slurm.md run as they are."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import millpond
from manual import blocks
from mishaps import whole_steps
from replays import PROGRAMS as MPI_PROGRAMS
from support import ROOT, drained_steps, wait_for

pytest_plugins = ["c.fixtures", "replays", "slurms"]

LAMMPS_SCRIPT, STAGING_SCRIPT, _ = blocks("docs/slurm.md", "sh")
EXAMPLE = ROOT / "examples/lammps"


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setenv("MILLPOND_MEMORY", "32M")
    monkeypatch.setenv("MILLPOND_FAILURE_TIMEOUT", "3s")
    os.symlink(ROOT / "tests/programs/simulate.py", "simulate")


def placed(log, attempt):
    """The nodes of the attempt's ranks, in rank order."""
    return [node for _, node in sorted(re.findall(rf"attempt {attempt}: rank (\d+) on (\w+)", log))]


def test_lammps_loses_one_of_three_nodes_and_finishes_with_the_right_result(slurm, build, mpirun, memory_dir):
    shutil.copy(
        build(EXAMPLE / "melt.c", "-isystem", "/usr/include/lammps", "-llammps", compiler="mpicc"), "."
    )
    shutil.copy(EXAMPLE / "in.melt", ".")
    Path("plain").mkdir()
    undisturbed = mpirun(3, "../melt", "../in.melt", "out", 600, "--dump", cwd="plain")
    with millpond.open("out") as store:
        store.stream("atoms", drain="lazy")
    # LAMMPS waits here, with step 300 behind it.
    os.mkfifo("saving.400.dump")

    cluster = slurm(3)
    job = cluster.submit(LAMMPS_SCRIPT)
    job.wait_for_output("saving step 300: 2016 atoms on 3 ranks")
    wait_for(lambda: re.search(r"\b300\b", cluster.output("millpond", "ls", "out", "atoms")), "the commit")
    before = cluster.servers()
    assert sorted(before) == ["n1", "n2", "n3"] and not drained_steps("out", "atoms")
    # This opens once LAMMPS has opened it, and its dump is more than a pipe holds.
    with open("saving.400.dump", "rb"):
        os.rename("saving.400.dump", "fifo")
        cluster.lose("n2", before["n2"]["paths"])
        log = job.finish()
    assert "going on without n2" in log and "restored step 300: 2016 atoms on 2 ranks" in log
    assert Path("restored.300.dump").read_bytes() == Path("saving.300.dump").read_bytes()
    undisturbed.finish()
    # Other numbers of ranks add the forces in another order.
    expected = np.loadtxt("plain/saving.600.dump", skiprows=9)[:, 5:]
    with millpond.open("out", mode="r") as store:
        step = store.stream("atoms")[600]
        found = np.hstack([step["x"][...], step["v"][...]])[np.argsort(step["id"][...])]
    assert np.abs(found - expected).max() < 1e-6
    assert drained_steps("out", "atoms") == [500, 600] and not list(memory_dir.iterdir())


def test_a_spare_stands_in_for_a_node_that_slurm_has_not_yet_missed(slurm):
    cluster = slurm(3)
    command = "sh -c 'echo $$ > srun.pid; exec srun --overlap ./simulate --stall'"
    script = f"exec millpond run out --spare 1 --retries 1 -- {command}"
    job = cluster.submit(script, "-N3", "--ntasks-per-node=2", "--no-kill")
    job.wait_for_output("stalled")
    cluster.lose("n2", cluster.servers()["n2"]["paths"], is_noticed=False)
    Path("give-up").touch()
    cluster.strike([int(Path("srun.pid").read_text())])
    job.wait_for_output("resumed")
    cluster.mark_down("n2")
    log = job.finish()
    assert [placed(log, 0), placed(log, 1)] == [["n1", "n1", "n2", "n2"], ["n1", "n1", "n3", "n3"]]
    assert "going on without n2" in log and "resumed 2" in log and whole_steps() == [4, 5]


def test_a_staging_node_serves_the_others(slurm, monkeypatch):
    monkeypatch.setenv("SHOW_SERVERS", "1")
    log = slurm(4).submit(STAGING_SCRIPT).finish()
    assert placed(log, 0) == ["n1", "n1", "n2", "n2"] and "servers on n4\n" in log
    assert whole_steps() == [4, 5]


def test_a_spare_stands_in_for_a_chosen_staging_node(slurm, monkeypatch):
    monkeypatch.setenv("SHOW_SERVERS", "1")
    cluster = slurm(4)
    flags = "--hosts 'n[2-3]' --staging --spare 1 --retries 1"
    job = cluster.submit(f"exec millpond run out {flags} -- srun ./simulate --stall", "-N4", "--no-kill")
    job.wait_for_output("stalled")
    cluster.lose("n3", cluster.servers()["n3"]["paths"])
    cluster.strike([int(re.search(r"stalled as (\d+)", job.log)[1])])
    log = job.finish()
    assert re.findall(r"servers on (.*)", log) == ["n2 n3", "n2 n4"]
    assert placed(log, 0) == placed(log, 1) == ["n1"] and "resumed 2" in log


def test_a_job_that_is_cancelled_drains_what_keep_has_not_displaced(slurm, memory_dir):
    cluster = slurm(3)
    job = cluster.submit("exec millpond run out --retries 3 -- srun ./simulate --stall", "-N3")
    job.wait_for_output("stalled")
    assert not drained_steps("out", "s")
    cluster.output("scancel", job.id)
    log = job.finish("CANCELLED")
    assert drained_steps("out", "s") == whole_steps() == [1, 2]
    assert "told to end; draining" in log and "attempt 1" not in log and not list(memory_dir.iterdir())


def test_all_ranks_stop_at_one_step_ahead_of_the_time_limit(slurm):
    script = "date +%s; exec millpond run out --stop-margin 54s -- srun ./simulate --until-stopped"
    began, _, log = slurm(2).submit(script, "-N2", "--time=1").finish().partition("\n")
    stops = re.findall(r"stopped at step (\d+), at (\S+)", log)
    assert len(stops) == 2 and {int(step) for step, _ in stops} == set(whole_steps())
    assert all(float(time) > int(began) + 2 for _, time in stops)


def test_a_time_limit_that_is_raised_is_followed(slurm):
    Path("raise.sh").write_text("""
    first=$(cat "$MILLPOND_STOP_FILE")
    scontrol update jobid=$SLURM_JOB_ID timelimit=2
    while [ $(cat "$MILLPOND_STOP_FILE") = $first ]; do sleep 0.1; done
    echo $first $(cat "$MILLPOND_STOP_FILE")
    """)
    log = slurm(1).submit("exec millpond run out --stop-margin 54s -- sh raise.sh", "--time=1").finish()
    first, second = map(float, re.search(r"^([\d.]+) ([\d.]+)$", log, re.MULTILINE).groups())
    assert second - first == pytest.approx(60, abs=5)


def test_up_leaves_servers_for_the_jobs_later_steps(slurm, memory_dir):
    script = """
    millpond up out --hosts n9 || echo "refused with $?"
    millpond up out
    SHOW_SERVERS=1 srun ./simulate
    millpond up out
    millpond down out
    """
    log = slurm(2).submit(script, "-N2").finish()
    assert re.search(r"n9 is not a node of job \d+, which has n1,n2\nrefused with 1", log)
    assert "out is up" in log and "servers on n1 n2\n" in log and "out is already up" in log
    assert drained_steps("out", "s") == [4, 5] and not list(memory_dir.iterdir())


def test_mpirun_and_unchanged_programs_keep_off_the_spare(slurm):
    write = 'echo "$SLURMD_NODENAME" > "out/rank.$OMPI_COMM_WORLD_RANK"'
    run = f"exec millpond run out --posix --spare 1 -- mpirun --bind-to none sh -c '{write}'"
    log = slurm(3).submit(run, "-N3").finish()
    assert {path.name: path.read_text() for path in Path("out").glob("rank.*")} == {
        "rank.0": "n1\n",
        "rank.1": "n2\n",
    }
    assert "nothing was buffered" not in log


def test_a_rank_restarts_alone_under_srun(slurm, open_mpi, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(ROOT / "build/cache"))
    cluster, program = slurm(3), f"{sys.executable} {MPI_PROGRAMS}/stencil.py 1000 20 2000"
    job = cluster.submit(f"exec millpond run out --log-messages --message-memory=4M -- srun {program}", "-N3")
    wait_for(lambda: Path("out/probes/19").exists() or not job.running(), "a checkpoint")
    (rank,) = (
        pid
        for pid in cluster.tasks("n2")
        if b"MILLPOND_REPLAY_RANK=" in Path(f"/proc/{pid}/environ").read_bytes()
    )
    cluster.strike([rank])
    log = job.finish()
    assert "restarts: 1," in log and log.count("checksum") == 1
    assert [len(Path(f"resumed.{rank}").read_text().split()) for rank in range(3)] == [1, 2, 1]


def test_what_a_script_sets_for_its_own_steps_does_not_reach_the_servers(slurm):
    theirs = "SLURM_DEBUG=1 SLURM_STDOUTMODE=step.log SLURM_GPUS_PER_SOCKET=1 SLURM_SRUN_MULTI=set"
    log = slurm(2).submit(f"{theirs} exec millpond run out -- printenv SLURM_DEBUG", "-N2").finish()
    assert log.startswith("1\n") and "on 2 servers" in log


def test_a_launchers_daemon_that_srun_starts_is_not_taken_for_a_rank(slurm, mpis, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(ROOT / "build/cache"))
    ranks = f"mpirun.mpich -localhost 127.0.0.1 -n 2 {mpis('mpich').build('misfits.c')} none"
    script = f"exec millpond run out --log-messages --message-memory=4M -- {ranks}"
    log = slurm(2).submit(script, "-N2").finish()
    assert "number 10\n" in log and "ranks: 2, restarts: 0" in log
