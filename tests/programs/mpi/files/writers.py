import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
life = int(os.environ.get("MILLPOND_REPLAY_LIFE", 1))
deaths = os.environ.get("DEATHS", "").split()[life - 1 : life]


def main(steps, log):
    import numpy as np
    from mpi4py.MPI import COMM_WORLD

    # The first life compiles it, and the others find that in __pycache__.
    sys.path.insert(0, ".")
    sys.dont_write_bytecode = False
    from given import FACTOR

    total = Path(f"total.{rank}")
    for step in range(1, steps + 1):
        before = int(total.read_text()) if total.exists() else 0
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as new:
            new.write(str(before + step * FACTOR))
        os.replace(new.name, total)
        print(step, before, file=log, flush=step % 2)
        with open(f"reopened.{rank}", "a") as reopened:
            print(step, file=reopened)
        np.save(f"array.{rank}.{step}", np.arange(30000) + step)
        if step > 1:
            print(np.load(f"array.{rank}.{step - 1}.npy").sum(), file=log)
            os.unlink(f"array.{rank}.{step - 1}.npy")
        shutil.copy(total, f"copy.{rank}.{step}")
        if rank == 0 and str(step) in deaths:
            os.kill(os.getpid(), signal.SIGKILL)
        COMM_WORLD.Barrier()


with open(f"log.{rank}", "a") as log:
    print("before MPI_Init", file=log, flush=True)
    main(int(sys.argv[1]), log)
