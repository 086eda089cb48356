"""Ranks are killed by a timer, and only they start again. `--runs=50` makes a soak of it."""

import random
import re
import subprocess
import time
from pathlib import Path

import pytest

from replays import PROGRAMS, draw_victims, kill_rank, lose_node, parent_of, processes, programs, report
from support import ROOT, kill, wait_for

pytest_plugins = ["replays"]

RANKS = 4
SET_UPS = {
    "one node": [],
    "tcp": ["--transport=tcp"],
    "three nodes": ["--servers=3"],
    "libfabric": ["--transport=fabric"],
}
OWN_TRANSPORT = ["--transport=tcp", "--mpi-transport"]
# The flag refuses the shared memory that other tests choose. The rest keeps the MPIs on loopback.
OWN_VARIABLES = {"OMPI_MCA_btl": "self,tcp", "UCX_TLS": "self,tcp", "FI_PROVIDER": "tcp"}
OWN_VARIABLES |= dict.fromkeys(["OMPI_MCA_btl_tcp_if_include", "UCX_NET_DEVICES", "FI_TCP_IFACE"], "lo")
TASKS = 600
WORKERS = ["workers.c", TASKS, 2000]


def started(job):
    def all_run():
        assert job.running(), job.stderr
        return len(found := programs(job)) == RANKS and found

    return wait_for(all_run, "the ranks")


def disturb(job, seed, seconds, first_output=""):
    """Kills ranks within `seconds` of the first output, or at times of their start. Waits for the job."""
    draw, pids, kills = random.Random(seed), started(job), 0
    rounds = draw_victims(draw, RANKS)
    if draw.random() < 0.75:
        job.wait_for_output(first_output)
    for victims in rounds:
        time.sleep(draw.uniform(0, seconds / len(rounds)))
        for rank in victims:
            kills += kill_rank(job, rank)
            time.sleep(draw.uniform(0, 0.1) * (len(set(victims)) == 1))
        now = programs(job)
        assert all(now.get(rank, pid) == pid for rank, pid in pids.items() if rank not in victims)
        pids = {rank: pid for rank, pid in (pids | now).items() if rank not in victims}
    output = job.finish()
    # The last kills may have come too late.
    assert 0 < report(job)["restarts"] <= kills
    return output


def check_workers(output, may_lose_output=False):
    """A node takes with it the one stretch of lines that was on its way to the launcher."""
    *lines, last = output.splitlines()
    shown, printed = [int(line.split()[0]) for line in lines], list(range(20, TASKS + 1, 20))
    gap = (len(printed) - len(shown)) * may_lose_output
    assert gap <= 2 and any(shown == printed[:at] + printed[at + gap :] for at in range(len(printed)))
    assert last == f"sum {TASKS * (TASKS + 1) // 2}, workers that disagree: 0"


@pytest.mark.in_turn("set_up", SET_UPS)
def test_a_master_and_its_workers(logged, mpi, set_up, seed):
    job = logged(mpi, RANKS, mpi.build(WORKERS[0]), *WORKERS[1:], flags=SET_UPS[set_up])
    check_workers(disturb(job, f"{set_up} {seed}", 1, "20 done"))
    assert report(job)["message events"] >= 2 * TASKS


def test_streams_over_the_mpis_own_transport(logged, mpi, seed):
    flags = ["--servers=2", "--mpi-transport"] if seed % 4 == 3 else OWN_TRANSPORT
    job = logged(
        mpi, RANKS, mpi.build("streams.c"), 400, flags=flags, env=OWN_VARIABLES, stdin=subprocess.PIPE
    )
    draw, pids = random.Random(seed), started(job)
    job.wait_for_output("streaming")
    for rank in draw.sample(range(RANKS), 2):
        time.sleep(draw.uniform(0, 0.05))
        kill(pids[rank])
    job.popen.stdin.close()
    assert job.finish() == "streaming\nwrong words: 0\n"
    # A survivor that its MPI had aborted would be one more.
    assert report(job)["restarts"] == 2
    assert re.search(r"through the MPI's transport: [\d.]+ [KM]iB", job.stderr)


def test_without_a_death_all_frames_take_the_mpis_own_transport(logged, mpi):
    job = logged(mpi, 2, mpi.build("streams.c"), 100, flags=OWN_TRANSPORT, env=OWN_VARIABLES)
    job.finish()
    sent, carried = (
        float(re.search(rf"{it}: ([\d.]+) MiB", job.stderr)[1]) for it in ("logged", "transport")
    )
    assert carried >= 0.9 * sent


def test_an_own_transport_that_is_not_known_to_survive_is_refused(logged, mpi):
    variables = OWN_VARIABLES | {"OMPI_MCA_btl": "self,vader", "UCX_TLS": "self,sm"}
    job = logged(mpi, 2, mpi.build("streams.c"), 1, flags=OWN_TRANSPORT, env=variables)
    job.finish(1)
    assert re.search(r"=self,\w+ the MPI is not known to survive a rank's death", job.stderr)


def test_a_death_while_the_mpis_start_together_ends_the_job(logged, mpi):
    # Rank 0 might be connecting to the launcher, so it must not be told to end at once.
    script = """
        if [ "$MILLPOND_REPLAY_RANK" = 1 ]; then until [ -e ready ]; do sleep 0.01; done; kill -9 $$; fi
        trap 'touch told' TERM; touch ready; "$0" 1 & wait
    """
    job = logged(mpi, 2, "sh", "-c", script, mpi.build("streams.c"), flags=OWN_TRANSPORT, env=OWN_VARIABLES)
    job.finish(137)
    assert "rank 1 died by signal 9 before all ranks were through MPI_Init" in job.stderr
    assert not Path("told").exists()


def test_a_launcher_that_hangs_after_such_a_death_is_killed(logged, open_mpi, memory_dir):
    class Hanging:
        def launcher(self, size):
            script = Path("mpirun-that-hangs").absolute()
            script.write_text('#!/bin/sh\n"$@"\nexec sleep 1000\n')
            script.chmod(0o755)
            return [script, *open_mpi.launcher(size)]

    flags = [*OWN_TRANSPORT, "--mpicc", open_mpi.tool("mpicc")]
    job = logged(Hanging(), 2, "sh", "-c", "kill -9 $$", flags=flags, env=OWN_VARIABLES)
    job.finish(137)
    assert "after its job failed; it is killed" in job.stderr
    assert "before all ranks were through MPI_Init" in job.stderr
    assert not list(memory_dir.iterdir())


@pytest.mark.debians_binary
def test_lammps_leaves_the_same_files(logged, mpi, seed):
    def start(folder, *flags):
        Path(folder).mkdir()
        variables = ["-var", "examples", ROOT / "examples/lammps", "-var", "steps", 600]
        command = ["lmp", *variables, "-in", PROGRAMS / "in.kills"]
        return logged(mpi, RANKS, *command, flags=flags, cwd=folder, env=mpi.libraries())

    def results(folder, output):
        files = {
            path.name: path.read_bytes() for path in Path(folder).glob("*.*") if path.name != "log.lammps"
        }
        return files, re.findall(r"^ +\d+(?: +\S+){5} *$", output, re.MULTILINE)

    calm = start("calm")
    started(calm)
    began, expected = time.monotonic(), results("calm", calm.finish())
    seconds = time.monotonic() - began
    assert len(expected[0]) == 8 and len(expected[1]) == 31
    job = start("disturbed", *list(SET_UPS.values())[seed % len(SET_UPS)])
    output = disturb(job, seed, seconds / 2, "Step")
    assert results("disturbed", output) == expected


@pytest.mark.debians_binary
def test_hpcc_passes_its_own_checks(logged, mpi, seed):
    example = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
    Path("hpccinf.txt").write_text(example.read_text().replace("1000         Ns", "400          Ns"))
    # RandomAccess exchanges whole buckets that it has filled in part, and their rest may differ in a replay.
    disturb(logged(mpi, RANKS, "hpcc", flags=["--compare=envelopes"], env=mpi.libraries()), seed, 3)
    results = Path("hpccoutf.txt").read_text()
    assert "Success=1" in results and "FAILED" not in results


@pytest.mark.in_turn("servers", [2, 3])
def test_the_ranks_of_a_lost_node_start_again_on_another(logged, mpi, memory_dir, servers, seed):
    job = logged(
        mpi, RANKS, mpi.build(WORKERS[0]), TASKS, 5000, flags=[f"--servers={servers}", "--failure-timeout=1s"]
    )
    draw, pids = random.Random(f"{servers} {seed}"), started(job)
    job.wait_for_output("20 done")
    # Rank 0's node goes in half of the runs.
    victims = lose_node(job, seed // 2 % 2 * draw.randrange(1, servers), servers, draw.uniform(0, 0.5))

    def are_all_back():
        """On a busy machine the job may end unseen. The count of restarts then vouches for the survivors."""
        now = programs(job)
        assert all(now.get(rank, pid) == pid for rank, pid in pids.items() if pid not in victims)
        return not job.running() or (len(now) == RANKS and not set(now.values()) & set(victims))

    wait_for(are_all_back, "the lost ranks")
    check_workers(job.finish(), may_lose_output=pids[0] in victims)
    assert report(job)["restarts"] == len(victims)
    assert not list(memory_dir.iterdir())


def test_a_rank_outlives_its_supervisor(logged, mpi):
    job = logged(mpi, RANKS, mpi.build(WORKERS[0]), *WORKERS[1:])
    pids = started(job)
    job.wait_for_output("20 done")
    kill(parent_of(pids[0]))
    check_workers(job.finish())
    assert report(job)["restarts"] == 1


def lose_mpichs_daemon(logged, mpich, *flags):
    job = logged(mpich, RANKS, mpich.build(WORKERS[0]), TASKS, 10000, flags=flags)
    pids = started(job)
    job.wait_for_output("20 done")
    kill(parent_of(parent_of(parent_of(pids[0]))))
    return job


def test_ranks_on_several_nodes_outlive_mpichs_launcher(logged, mpis, memory_dir):
    job = lose_mpichs_daemon(logged, mpis("mpich"), "--servers=2")
    lines = job.finish().splitlines()
    # What the daemon had not passed on is lost with it.
    assert len(lines) == len(set(lines)) >= TASKS // 20 and lines[-1].endswith("disagree: 0")
    assert "its ranks go on without it" in job.stderr and report(job)["restarts"] == 0
    assert not list(memory_dir.iterdir())


def test_on_one_node_the_launchers_death_fails_the_attempt(logged, mpis, memory_dir):
    job = lose_mpichs_daemon(logged, mpis("mpich"))
    assert job.wait() != 0 and "the launcher ended before its ranks had" in job.stderr
    wait_for(lambda: not processes(), "the ranks to end", timeout=30)
    assert not list(memory_dir.iterdir())
