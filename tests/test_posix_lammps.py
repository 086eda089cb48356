"""An unchanged LAMMPS is killed together with a server, and `run --retries` continues it from the buffer."""

import os
import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from mishaps import status, thread_states
from posix_runs import LMP, MPIRUN, buffered_files, contents
from support import wait_for

pytest_plugins = ["posix_runs"]

ATOMS = 4 * 9 * 8 * 7
STEPS_AFTER = 30
JOB = f"""
newest=$(ls | sed -n 's/^restart\\.//p' | sort -n | tail -1)
echo "attempt $MILLPOND_ATTEMPT from step ${{newest:=0}}"
last=100000
if [ $newest != 0 ]; then
    pause chosen
    last=$((newest / 10 * 10 + {STEPS_AFTER}))
fi
{MPIRUN} -n 3 sh -c 'echo "rank $OMPI_COMM_WORLD_RANK is $$"; exec "$@"' - \\
    {LMP} -screen none -var first $newest -var last $last -in "$PROGRAMS/in.continue" < /dev/null
"""


def restart_files(folder="out"):
    """By step."""
    files = buffered_files(folder).items()
    return {int(name.partition(".")[2]): file for name, file in files if name.startswith("restart.")}


def stop_within_a_restart_file(writer):
    """Gives the step whose file the stopped process has open."""

    def open_step():
        os.kill(writer, signal.SIGSTOP)
        wait_for(lambda: thread_states(writer) == {"T"}, "LAMMPS to stop")
        steps = [step for step, file in restart_files().items() if file["writing"]]
        if not steps:
            os.kill(writer, signal.SIGCONT)
        return steps

    return wait_for(open_step, "LAMMPS to be caught writing")[0]


def whole_frames(trajectory):
    """Each frame's step and atoms. A killed writer may leave part of a frame, as on a disk."""
    frames = [frame.split("\n") for frame in trajectory.read_text().split("ITEM: TIMESTEP\n")[1:]]
    return [(int(lines[0]), sorted(lines[8:-1])) for lines in frames if len(lines) == 8 + ATOMS + 1]


@pytest.mark.parametrize("is_home", [True, False], ids=["the writer's server", "another"])
def test_lammps_continues_from_a_restart_file_that_had_not_drained(script, is_home):
    job = script(JOB, "--servers=3", "--retries=1", "--drain=lazy", "--memory=256M")
    for rank in range(3):
        job.wait_for_output(f"rank {rank} is ")
    ranks = dict(re.findall(r"rank (\d) is (\d+)", job.stdout))
    wait_for(lambda: max(restart_files(), default=0) > 30, "some restart files")
    torn = stop_within_a_restart_file(int(ranks["0"]))
    candidates = [server for server in status()["servers"] if ("#" not in server["node"]) == is_home]
    server = max(candidates, key=lambda server: server["root"])
    for pid in (server["pid"], *ranks.values()):
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    for path in server["paths"]:
        shutil.rmtree(path, ignore_errors=True)

    job.wait_for_output("paused chosen")
    saved = int(re.search(r"attempt 1 from step (\d+)", job.stdout)[1])
    # Seldom, the request to close it was already on its way.
    assert saved in (torn - 2, torn)
    assert not [name for name in contents("out") if name.startswith("restart.")]
    assert len(status()["servers"]) == 2
    job.send_line()
    job.finish()

    # The first attempt's files are those of a run that nothing disturbed.
    plain = f'{MPIRUN} -n 3 {LMP} -var first 0 -var last {saved} -in "$PROGRAMS/in.continue"'
    script(plain, folder="plain", plain=True).finish()
    left, expected = contents("out"), contents("plain")
    last = saved // 10 * 10 + STEPS_AFTER
    assert set(left) == {"trajectory.dump", *(f"restart.{step}" for step in range(2, last + 1, 2))}
    assert [name for name in expected if left[name] != expected[name]] == ["trajectory.dump"]
    assert len({len(data) for name, (_, data) in left.items() if name.startswith("restart.")}) == 1
    frames, earlier = whole_frames(Path("out/trajectory.dump")), whole_frames(Path("plain/trajectory.dump"))
    assert frames[: len(earlier)] == earlier
    assert {step for step, _ in frames} == set(range(0, last + 1, 10))
