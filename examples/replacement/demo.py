"""Replace a running server and an analysis service in one transaction, under load."""

import argparse
import contextlib
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from load import Load

import millpond

ANSWERS_PER_PHASE = 20
DEADLINE_SECONDS = 60


def replace(store: millpond.Store, old: tuple[str, str], new: tuple[str, str], abort: bool = False) -> None:
    """Each pair is a server's id and a service's address."""
    with store.transaction() as tx:
        tx.add_server(new[0])
        tx.add_service("mean", new[1])
        tx.retire_server(old[0])
        tx.retire_service("mean", old[1])
        if abort:
            tx.abort("this was a rehearsal")
    tx.wait()


class Demo(contextlib.ExitStack):
    """Leaving a `with` block ends the processes that are left."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def start(self, *args: str | Path) -> tuple[subprocess.Popen, str]:
        """A process, and the line that it prints when it has started."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = self.enter_context(subprocess.Popen([sys.executable, *args], **pipes))
        self.callback(process.kill)
        if not (line := process.stdout.readline().strip()):
            sys.exit(f"{process.args} failed.")
        return process, line

    def start_server(self, node: str, *flags: str) -> subprocess.Popen:
        return self.start("-m", "millpond", "serve", self.path, "--memory=64M", f"--node={node}", *flags)[0]

    def start_service(self) -> tuple[subprocess.Popen, str]:
        return self.start(Path(__file__).with_name("service.py"), self.path)


def wait_for(load: Load, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        if load.failures or time.monotonic() > deadline:
            sys.exit(f"The demo is stuck. Failed requests: {load.failures}")
        time.sleep(0.01)


def await_answers(load: Load, address: str) -> None:
    """Until every client has had some more from there."""
    goals = [(answers, answers[address] + ANSWERS_PER_PHASE) for answers in load.answers]
    wait_for(load, lambda: all(answers[address] >= goal for answers, goal in goals))


def show(store: millpond.Store) -> None:
    servers = ", ".join(sorted(f"{server.node} ({server.state})" for server in store.servers()))
    print(f"   Servers: {servers}. The service is at {', '.join(store.lookup('mean'))}.")


def run(demo: Demo) -> None:
    print("1. Starting a server, a service, and clients that write steps and ask about each.")
    old_server = demo.start_server("old")
    old_service, old_address = demo.start_service()
    with millpond.open(demo.path) as store:
        store.stream("field").rewind(-1)
        with store.transaction() as tx:
            tx.add_service("mean", old_address)
        tx.wait()

        with Load(demo.path, node="old") as load:
            await_answers(load, old_address)
            show(store)

            print("2. Starting a standby server and a second service, and aborting the replacement.")
            new_server = demo.start_server("new", "--standby")
            new_service, new_address = demo.start_service()
            ids = {server.pid: server.id for server in store.servers()}
            old, new = (ids[old_server.pid], old_address), (ids[new_server.pid], new_address)
            with contextlib.suppress(millpond.Aborted):
                replace(store, old, new, abort=True)
            await_answers(load, old_address)
            show(store)

            print("3. Replacing both.")
            replace(store, old, new)
            wait_for(load, lambda: old_server.poll() == old_service.poll() == 0)
            print("   The old server and the old service have ended by themselves.")
            await_answers(load, new_address)
            show(store)
    new_service.communicate()
    new_server.terminate()
    new_server.wait()

    by_old, by_new = (sum(answers[at] for answers in load.answers) for at in (old_address, new_address))
    steps = len(millpond.open(demo.path, mode="r").stream("field"))
    print(
        f"\nThe old service answered {by_old} requests and the new one {by_new}; {len(load.failures)} failed."
    )
    print(f"The directory has {steps} steps, one for each request.")
    if load.failures or steps != by_old + by_new:
        sys.exit(f"Something was lost: {load.failures}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    with Demo(parser.parse_args().store) as demo:
        run(demo)


if __name__ == "__main__":
    main()
