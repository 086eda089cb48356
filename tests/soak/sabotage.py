"""Ways to break each promise behind Millpond's back, with what the soak must then say."""

import re
import signal
from pathlib import Path

from soak.faults import kill_all
from soak.hosts import NODES


def tear(site, draw, node):
    site.programs["scribe", 0].send_signal(signal.SIGSTOP)
    site.command("drain", "out")
    with next(Path("out").glob("restart.[0-9]")).open("ab") as file:
        file.write(b"more")
    site.programs["outsider", 0].wait(60)


def lose_all(site, draw, node):
    # Millpond would own up to it before a check of the data could notice.
    site.alarms = re.compile("panicked")
    kill_all(site, draw, node, erased=NODES)


def hang(site, draw, node):
    site.programs["scribe", 0].send_signal(signal.SIGSTOP)


def litter(site, draw, node):
    Path(f"spill{node}", "litter").touch()


def chatter(site, draw, node):
    with site.programs["reader", 0].log.with_suffix(".stdout").open("a") as output:
        output.write("hello")


def unlock(site, draw, node):
    next(Path(f"memory{node}").glob("*/pool")).chmod(0o644)


SABOTAGES = {
    "tear": (tear, "of a file is torn"),
    "lose_all": (lose_all, "was committed, and step|went back from|produced twice|is older than"),
    "hang": (hang, "for the scribe to go on"),
    "litter": (litter, "litter"),
    "chatter": (chatter, "has printed"),
    "unlock": (unlock, "others can reach"),
}
