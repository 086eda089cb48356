"""The job that test_kills.py kills. It forks its ranks on request, so that they start in a millisecond.

Each line of input is `["fork", plan]`, answered with a pid, or `["reap", pid]`, answered with its status.
A rank appends what it sees to the file `plan["events"]`, one `[event, value]` a line.
"""

import itertools
import json
import os
import random
import sys
import time
import traceback

import numpy as np

import millpond


def field(run, number, start, stop):
    """No two runs, steps or places have a value in common."""
    return np.arange(start, stop, dtype=np.uint64) + np.uint64(run << 48 | number << 24)


def check_whole(number, attrs, read):
    """Check that one run wrote all of a step, and return that run. `read(name)` gives a variable."""
    run, size, length = attrs["run"], attrs["size"], attrs["length"]
    assert read("authors").tolist() == [[run, number, rank] for rank in range(size)], (
        f"step {number} is mixed"
    )
    assert np.array_equal(read("field"), field(run, number, 0, length)), f"step {number} is torn"
    return run


def check_step(step):
    return check_whole(step.number, step.attrs, lambda name: step[name][...])


def write(stream, number, run, length, way):
    rank, size = stream.store.rank, stream.store.size
    start, stop = length * rank // size, length * (rank + 1) // size
    with stream.write(number) as w:
        w.attrs.update(run=run, size=size, length=length)
        if way == "reserve":
            w.reserve("field", "uint64", stop - start, length, start)[:] = field(run, number, start, stop)
        else:
            w.put("field", field(run, number, start, stop), length, start, copy=way == "copy")
        w.append("authors", [[run, number, rank]])
    return w


def simulate(report, run, stream, length, opening, steps=None, gate=None):
    """Write for ever, or write `steps` steps, the last of them once the file `gate` exists, and close."""
    chance = random.Random(f"{run} {opening.get('rank')}")
    with millpond.open("out", **opening) as store:
        heat, probes = store.stream(stream, keep=1), store.stream(f"{stream} probes", keep=3)
        last = heat.resume()
        done = last.number if last else -1
        report("resumed", [done, last and check_step(last)])
        probes.rewind(done)
        unheard = []
        for count, number in enumerate(itertools.count(done + 1), 1):
            while count == steps and not os.path.exists(gate):
                time.sleep(0.001)
            unheard.append(write(heat, number, run, length, chance.choice(["copy", "later", "reserve"])))
            write(probes, number, run, 10, "copy")
            if count == steps:
                break
            # The rank runs up to three steps ahead of what it knows to be committed.
            while len(unheard) > chance.randrange(4):
                unheard[0].wait()
                report("committed", unheard.pop(0).number)
        report("closing")
    report("committed", number)
    report("closed")


def be_rank(events, **plan):
    log = os.open(events, os.O_WRONLY | os.O_APPEND)

    def report(event, value=None):
        os.write(log, f"{json.dumps([event, value])}\n".encode())

    try:
        simulate(report, **plan)
    except millpond.Aborted as error:
        report("aborted", str(error))
    except BaseException:
        report("failed", traceback.format_exc())
    finally:
        os._exit(0)


def main():
    answers = int(sys.argv[1])
    for line in sys.stdin:
        request, argument = json.loads(line)
        if request == "reap":
            answer = os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1])
        elif (answer := os.fork()) == 0:
            os.close(answers)
            be_rank(**argument)
        os.write(answers, b"%d\n" % answer)


if __name__ == "__main__":
    main()
