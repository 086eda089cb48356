"""`due`, `should_stop`, and the end of a job: SIGTERM and the time limit."""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import millpond
from mishaps import OWN_MOUNTS, commit, status, whole_steps
from support import ROOT, cli, drained_steps, wait_for

SIMULATE = ROOT / "tests/programs/simulate.py"


def test_a_checkpoint_is_due_by_its_cost_and_the_time_between_failures(out):
    def seconds_until_due(stream, cost):
        assert stream.due() and stream.due()
        with stream.write(0) as w:
            time.sleep(cost)
            w.put("x", 1)
        began = time.monotonic()
        while not stream.due():
            time.sleep(0.001)
        return time.monotonic() - began

    # The intervals are 0.31 s and 1.23 s. A busy machine only makes steps dearer and answers later.
    with millpond.open(out, mtbf="5s", memory="8M") as store:
        assert seconds_until_due(store.stream("cheap"), 0.01) > 0.28
        assert seconds_until_due(store.stream("dear"), 0.2) > 1.15
    with millpond.open(out, mtbf="inf") as store:
        commit(stream := store.stream("s"), 0)
        assert stream.due()
        commit(stream, 1)
        assert not any(stream.due() for _ in range(100_000)) and not store.should_stop()


def test_ranks_far_apart_hear_the_same_while_the_root_is_killed(ranks, out):
    cli("up", out, "--servers=3", "--memory=16M")

    def work(member):
        # Each rank alone would answer otherwise.
        with member.open(out, mtbf=f"{member.rank + 1}s", time_limit=4 + member.rank, stop_margin=0) as store:
            stream, heard, call = store.stream("s", keep=1), [], 0
            while not store.should_stop():
                if stream.due():
                    heard.append(call)
                    with stream.write(call) as w:
                        w.append("rank", [member.rank])
                time.sleep(0.002 * (call // 200 % 3 == member.rank))
                call += 1
                if member.rank == 0 and len(heard) == 3 and not Path("killed").exists():
                    Path("killed").touch()
                    os.kill(next(it["pid"] for it in status(out)["servers"] if it["root"]), signal.SIGKILL)
                time.sleep(0.0005)
            return heard, call, store.should_stop()

    try:
        first, *others = ranks(3, work)
    finally:
        cli("down", out)
    assert others == [first, first] and first[2] and 3 <= len(first[0]) < first[1] / 2
    assert drained_steps(out, "s") == first[0][-1:]


def test_most_calls_need_no_server_and_none_waits_for_another_rank(out):
    cli("up", out, "--memory=8M")
    pid = status(out)["servers"][0]["pid"]
    try:
        with millpond.open(out, group="g", rank=0, size=2, failure_timeout="1min") as store:
            # The last of these gets a ruling that covers many more.
            assert not any(store.should_stop() for _ in range(157))
            os.kill(pid, signal.SIGSTOP)
            try:
                assert not any(store.should_stop() for _ in range(20))
            finally:
                os.kill(pid, signal.SIGCONT)
    finally:
        cli("down", out)


def test_without_run_the_limit_comes_from_slurms_variable(out, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 100))
    with millpond.open(out) as store, millpond.open(out, stop_margin="2min") as late:
        assert not store.should_stop() and late.should_stop()


def test_the_time_to_stop_is_read_again_when_it_has_come(out, monkeypatch):
    monkeypatch.setenv("MILLPOND_STOP_FILE", "stop")
    first = time.time() + 1
    Path("stop").write_text(f"{first}\n")
    with millpond.open(out) as store:
        store.should_stop()
        Path("stop").write_text(f"{first + 1}\n")
        is_late = time.time() > first - 0.5
        wait_for(store.should_stop, "the time to stop")
    assert time.time() > first + 0.5 or is_late


def test_sigterm_drains_at_once_and_again_after_the_programs_last_step(spawn, memory_dir):
    run = ["millpond", "run", "out", "--servers=2", "--retries=2", "--", SIMULATE, "--stall", "--last-words"]
    job = spawn(run, stdin=subprocess.PIPE)
    job.wait_for_output("stalled")
    assert not drained_steps("out", "s")
    job.send_signal(signal.SIGTERM)
    wait_for(lambda: drained_steps("out", "s") == [1, 2], "the drain")
    assert 'not drained yet: step 2 of "s" (8.0 KiB), step 1 of "s" (8.0 KiB)\n' in job.stderr
    job.popen.communicate(b"\n")
    job.finish()
    assert drained_steps("out", "s") == whole_steps() == [2, 3] and not list(memory_dir.iterdir())


def test_what_could_not_be_drained_is_named_and_kept(spawn):
    job = spawn(["millpond", "run", "out", "--", SIMULATE, "--stall"])
    job.wait_for_output("stalled")
    shutil.rmtree("out/s", ignore_errors=True)
    Path("out/s").write_text("in the way")
    job.send_signal(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert 'could not drain: step 2 of "s" (8.0 KiB), step 1 of "s"' in job.stderr
    Path("out/s").unlink()
    cli("drain", "out")
    assert drained_steps("out", "s") == [1, 2]


def test_a_program_that_does_not_stop_is_ended_before_the_time_limit(spawn):
    flags = ["--time-limit=0:10", "--stop-margin=4s", "--retries=5"]
    job = spawn(["millpond", "run", "out", *flags, "--", SIMULATE, "--stall"])
    job.wait_for_output("stalled")
    job.finish(128 + signal.SIGTERM)
    assert re.search(r"the time limit is in \d s; draining", job.stderr) and "attempt 1" not in job.stdout
    assert drained_steps("out", "s") == [1, 2]


def test_servers_keep_within_the_jobs_control_group(spawn):
    script = f"""
    mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory
    echo {256 << 20} | tee /sys/fs/cgroup/memory.max > /sys/fs/cgroup/memory/memory.limit_in_bytes
    millpond run out --servers 2 -- millpond status out
    millpond run out --memory 300M -- true
    """
    job = spawn([*OWN_MOUNTS, "sh", "-c", script])
    assert re.findall(r"memory .* of (.*)", job.finish(1)) == ["32.0 MiB"] * 2
    assert "the memory that this job may use is 256.0 MiB" in job.stderr
