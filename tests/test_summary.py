"""The last line of `millpond run`."""

import re
import sys

from mishaps import MIB
from support import ROOT, cli

START = """import os
from mishaps import *
store = millpond.open("out"); s = store.stream("s", drain="lazy")
"""
TIME = r"[\d.]+ s"


def summary(spawn, program, *flags, status=0):
    command = ["millpond", "run", "out", *flags, "--", sys.executable, "-c", START + program]
    job = spawn(command, env={"PYTHONPATH": ROOT / "tests"})
    assert job.finish(status) == ""
    return job.stderr.splitlines()[-1]


def test_it_adds_up_all_attempts_and_the_last_drain(spawn):
    program = f"""
if os.environ["MILLPOND_ATTEMPT"] == "0":
    commit(s, 0, 1, size={MIB}, until="drained")
    os._exit(3)
s.resume(); s.write(2).abort("no"); commit(s, *range(3, 9), size={MIB}); store.close()
"""
    assert re.fullmatch(
        r"millpond: 8 steps \(8.0 MiB\) committed, 1 aborted; "
        rf"8.0 MiB drained, [2-8].\d MiB spilled; {TIME} on 1 server",
        summary(spawn, program, "--retries=1", "--memory=4M", "--spill=64M"),
    )


def test_it_survives_the_root(spawn):
    program = """
commit(s, 0, 1)
os.kill(next(server["pid"] for server in status()["servers"] if server["root"]), 9)
commit(s, 2); store.close()
"""
    assert re.fullmatch(
        r"millpond: 3 steps \(24.0 KiB\) committed, 0 aborted; "
        r"at least [\d.]+ \w+ drained, at least 0 B spilled; "
        rf"{TIME} on 3 servers, 1 lost",
        summary(spawn, program, "--servers=3", "--memory=8M"),
    )


def test_it_says_what_a_failed_drain_left(spawn):
    line = summary(spawn, "store.drain(); commit(s, 0); obstruct('s'); os._exit(0)", status=1)
    assert "0 B drained, up to 8.0 KiB not drained" in line


def test_it_leaves_out_what_servers_that_were_up_had_done(spawn):
    cli("up", "out")
    try:
        summary(spawn, "commit(s, 0, 1); store.close()")
        line = summary(spawn, "commit(s, 2); store.file('f', 'w').write(bytes(100)); store.close()")
    finally:
        cli("down", "out")
    assert "1 step (8.0 KiB) and 100 B of files committed, 0 aborted; 8.1 KiB drained" in line
