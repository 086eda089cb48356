"""The main program of each process that the `ranks` fixture starts: member.py JOB [RANK SIZE]."""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import millpond


@dataclass
class Member:
    rank: int
    size: int
    comm: object = None

    def open(self, path, **options):
        if self.comm is not None:
            return millpond.open(path, self.comm, **options)
        return millpond.open(path, **{"group": "test", "rank": self.rank, "size": self.size, **options})

    def share(self, length):
        """This rank's rows of `length`, as evenly as they divide."""
        return slice(length * self.rank // self.size, length * (self.rank + 1) // self.size)


def main(job, *place):
    if place:
        member = Member(*map(int, place))
    else:
        from mpi4py.MPI import COMM_WORLD

        member = Member(COMM_WORLD.rank, COMM_WORLD.size, COMM_WORLD)
    result = pickle.loads(Path(job).read_bytes())(member)
    Path(f"{job}.{member.rank}").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
