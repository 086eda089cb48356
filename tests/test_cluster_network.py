"""Three hosts in network namespaces, one of which is cut off or stopped, and comes back."""

import signal
from glob import glob

import pytest

import millpond
from mishaps import snapshot, whole_steps
from networks import Network
from support import drained_steps, wait_for

pytest_plugins = ["puppets"]


@pytest.mark.parametrize("fault", ["partition", "stop"])
@pytest.mark.parametrize("is_root", [True, False])
def test_a_server_that_comes_back_serves_nothing_stale_and_publishes_nothing(spawn, puppet, fault, is_root):
    network = Network(spawn, 3)
    flags = ["--memory=32M", "--listen=eth0", "--failure-timeout=2s"]
    servers, users = [], [puppet(*network.on(number)) for number in range(3)]
    for number in range(3):
        servers.append(spawn([*network.on(number), "millpond", "serve", "out", f"--node=n{number}", *flags]))
        wait_for(lambda: len(glob("out/.millpond/servers/*")) == len(servers))

    def steady_root():
        found = users[0]("status()['servers']")
        return sum(s["voter"] for s in found) == 3 and [s["node"] for s in found if s["steady"]]

    root = int(wait_for(steady_root)[0][1:])
    victim = root if is_root else (root + 1) % 3
    other = (victim + 1) % 3
    writer = users[other].open(stream={"keep": 1, "drain": "lazy"}, node=f"n{other}", failure_timeout=2)
    reader = users[victim].open(mode="r", node=f"n{victim}", failure_timeout=2)
    writer("commit(s, 0, until='drained'); commit(s, 1)")
    assert reader("checked(s[1])") == 1

    network.plug(victim, False) if fault == "partition" else servers[victim].send_signal(signal.SIGSTOP)
    writer("commit(s, 2, 3, until='drained')")
    wait_for(lambda: drained_steps("out", "s") == [3])
    before = snapshot("out/s")

    def look():
        try:
            assert reader("s.steps()") == [3]
        except (millpond.Unavailable, millpond.Timeout):
            return False
        return True

    if fault == "partition":
        look()
    network.plug(victim, True) if fault == "partition" else servers[victim].send_signal(signal.SIGCONT)
    wait_for(look)
    assert reader("checked(s[3])") == 3
    assert snapshot("out/s") == before
    writer("commit(s, 4, until='drained'); store.close()")
    reader("store.close()")
    writer("cli('down', 'out') and None")
    assert whole_steps() == drained_steps("out", "s") == [4]
