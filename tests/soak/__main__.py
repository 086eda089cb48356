"""Runs streams, claims, tables, files and forwarding together on five servers, under seeded faults.

The seed fixes the faults and their lengths. Real processes never repeat their own timing.
"""

import argparse
import os
import random
import re
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import millpond
from mishaps import OWN_MOUNTS
from soak import workloads
from soak.facts import floor, noted
from soak.faults import FAULTS
from soak.hosts import NODES, PATIENCE, Site
from soak.sabotage import SABOTAGES

FINISH = "import millpond, sys\nwith millpond.open('out') as store: store.stream(sys.argv[1]).finish()"


def wind_down(site):
    Path("stop").touch()

    def await_end(*names):
        for (name, _), process in site.programs.items():
            if name in names:
                process.wait(PATIENCE)
                site.judge(process, name)

    def finish(stream, *readers):
        site.spawn("finish", [sys.executable, "-c", FINISH, stream], 0).finish(timeout=PATIENCE)
        # One that an earlier fault has ended has yet to see the end.
        for _ in range(2):
            site.revive(readers)
            await_end(*readers)

    for rank in range(3):
        site.programs["job", rank].kill()
    await_end("job", "reader", "outsider", "producer", "clerk", "scribe")
    finish("raw", "analyser")
    site.revive(["receive"])
    finish("results", "follower", "forward")
    site.programs["receive", 0].send_signal(signal.SIGTERM)
    await_end("receive")
    site.command("down", "out")
    for server in site.servers.values():
        server.finish(timeout=PATIENCE)
        site.judge(server, "server")
    assert not site.leftovers(), site.leftovers()
    for store in ("out", "far"):
        site.command("verify", store)


def once_each(kind):
    twice = [fact for fact, count in Counter(noted(kind)).items() if count > 1]
    assert not twice, f"{kind} twice: {twice}"


def records_of(table):
    with closing(sqlite3.connect(f"out/{table}.db")) as file:
        return dict(file.execute("SELECT key, value FROM records"))


def check_the_directory():
    with millpond.open("out", mode="r") as store, millpond.open("far", mode="r") as far:
        last = store.stream("state").latest()
        workloads.check_state(last.number, last.attrs, last["cells"][...])
        assert last.number >= floor("state") and not store.stream("raw").steps()
        count = int(records_of("progress")["raw"]) + 1
        sums = {number: int(workloads.pattern(number, length=1000).sum()) for number in range(count)}
        assert count > floor("raw") and {key: int(value) for key, value in records_of("done").items()} == sums
        for copy in (store, far):
            results = copy.stream("results")
            assert {number: int(results[number]["sum"][...]) for number in results.steps()} == sums
        assert {number for number, _ in noted("follower")} == set(sums)
    assert not set(noted("aborted")) & set(noted("seen")), "a step that had aborted was read"
    resumed = set(noted("resumed"))
    assert len(resumed) == len(dict(resumed)), "the ranks of one run resumed different steps"
    for kind in ("producer", "analyser", "follower", "swapped"):
        once_each(kind)

    records = records_of("records")
    assert all(int(records[key]) == key for (key,) in noted("clerk"))
    assert all(int(records[it << 60]) >= floor(f"counter{it}") for it in range(workloads.COUNTERS))
    with closing(sqlite3.connect("out/records.db")) as file:
        tags = dict(file.execute("SELECT key, tag FROM by_tag JOIN records USING (id)"))
    assert tags == {key: key % 1_000_003 for key in records if key % 2}
    for name in (f"restart.{number}" for number in range(workloads.FILES)):
        assert floor(name) < 0 or workloads.version_of(Path("out", name).read_bytes()) >= floor(name)


def soak(options):
    site, draw, struck = Site(), random.Random(options.seed), Counter()
    try:
        for node in NODES:
            site.serve(node)
        site.settle()
        began, names = time.monotonic(), options.faults.split(",")
        while time.monotonic() - began < 60 * options.minutes or len(struck) < len(names):
            name = draw.choice([name for name in names if struck[name] == min(struck[it] for it in names)])
            node, is_root = draw.choice(NODES), draw.random() < 0.4
            node = site.root() if is_root else node
            print(f"{time.monotonic() - began:6.0f} s  {name} on n{node}{', the root' * is_root}", flush=True)
            time.sleep(draw.random())
            (FAULTS.get(name) or SABOTAGES[name][0])(site, random.Random(draw.random()), node)
            struck[name] += 1
            site.settle()
        assert noted("rot") or not struck["rot"], "no bit was found to flip"
        wind_down(site)
        check_the_directory()
    finally:
        site.end()
        os.system("tar -cf store.tar -C out .millpond 2> /dev/null")
    counts = ", ".join(f"{len(noted(kind))} by the {kind}" for kind in ("job", "analyser", "clerk", "scribe"))
    print(f"Every promise held through {struck.total()} faults. Writes acknowledged: {counts}")


def sabotage(folder):
    for name, (_, complaint) in SABOTAGES.items():
        command = [sys.executable, "-m", "soak", folder / name, "--minutes=0", f"--faults={name}"]
        said = subprocess.run(command, capture_output=True, text=True).stderr
        found = re.search(f"(?m)^(?!  ).*({complaint}).*", said.partition("AssertionError")[2])
        assert found, f"the soak has missed {name}:\n{said}"
        print(f"{name} is caught: {found[0].strip(': ')}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, for the logs")
    parser.add_argument("--minutes", type=float, default=60, help="it goes on until each fault has struck")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", default=",".join(FAULTS))
    parser.add_argument("--sabotage", action="store_true", help="show instead that its checks can fail")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.sabotage:
        return sabotage(options.folder)
    if not options.inside:
        os.execvp(OWN_MOUNTS[0], [*OWN_MOUNTS, sys.executable, "-m", "soak", *sys.argv[1:], "--inside"])
    options.folder.mkdir(parents=True)
    os.chdir(options.folder)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    soak(options)


main()
