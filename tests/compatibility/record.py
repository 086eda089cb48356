"""record.py FOLDER: keeps this version's store and interface there, to test all later versions with.

Run it once for each format version, at its release. The job is killed with half its data in the log.
"""

import inspect
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import millpond
from mishaps import OWN_MOUNTS
from support import ROOT, cli

# A log belongs to one user, one node and one path of its store.
PLACE = """
mount -t tmpfs none /mnt; cd /mnt
export MILLPOND_NODE=n1 MILLPOND_MEMORY_DIR=/mnt/memory MILLPOND_SPILL=0
"""


def write_and_die():
    store = millpond.open("out", memory="2M")
    heat = store.stream("heat", keep=3, drain="lazy")
    atoms = store.table("atoms", key=int, indexes={"mass": float})
    for n in (1, 2):
        with heat.write(n) as w:
            w.put("T", np.arange(12.0).reshape(3, 4) + 100 * n, dims=("y", "x"))
            w.put("mesh/mask", np.int32([n]), shape=3, start=1, fill=-1)
            w.attrs["time"] = n / 2
        w.wait()
        atoms.put(n, np.float64(10 * n).tobytes(), index={"mass": 10.0 * n})
        with store.file(f"restart.{n}", "w", drain="lazy") as f:
            f.write(b"version %d" % n)
        if n == 1:
            store.drain()
    os.kill(os.getpid(), signal.SIGKILL)


def python_interface():
    """A line for each parameter, with its position if it can be given by that."""
    for name in millpond.__all__:
        owner = getattr(millpond, name)
        members = inspect.getmembers(owner) if inspect.isclass(owner) else []
        for path, item in [(name, owner), *((f"{name}.{own}", it) for own, it in members if own[0] != "_")]:
            yield f"python {path}"
            parameters = inspect.signature(item).parameters.values() if inspect.isfunction(item) else []
            for position, it in enumerate(parameters):
                place = position if it.kind == it.POSITIONAL_OR_KEYWORD else "by name"
                yield f"python {path}({it.name}) {place}"


def c_interface():
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "bindings/c/include/millpond.h").read_text(), flags=re.DOTALL)
    for found in re.findall(
        r"^\w[^;(){}#]*\bmillpond_\w+\([^;{]*\);|MILLPOND_\w+ = -?\d+", header, re.MULTILINE
    ):
        yield "c " + " ".join(found.split())


def command_interface():
    for action in re.findall(r"^  ([a-z]+) ", cli("--help").stdout, re.MULTILINE):
        flags = re.findall(
            r"^ +(?:-\w, )?(--[a-z-]+)", cli(action, "--help", check=False).stdout, re.MULTILINE
        )
        yield from (f"command {action} {flag}" for flag in flags)


def interface():
    return sorted({*python_interface(), *c_interface(), *command_interface()})


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    (folder / "interface.txt").write_text("".join(f"{line}\n" for line in interface()))
    write = "from compatibility.record import write_and_die; write_and_die()"
    pack = 'tar -czS --numeric-owner --exclude="socket-*" --exclude="secret-*" --file "$2" out memory'
    script = f'{PLACE}"$0" -c "$1"; {pack}'
    subprocess.run(
        [*OWN_MOUNTS, "sh", "-c", script, sys.executable, write, folder / "store.tar.gz"], check=True
    )
