"""`millpond top`, in a terminal and without one."""

import re
import signal

import pytest

from mishaps import MIB, thread_states, together
from support import cli, wait_for

pytest_plugins = ["puppets", "clusters", "terminals"]

TOP = ["millpond", "top", "out", "--interval=0.1"]


def test_it_follows_a_store_from_before_its_first_server_to_after_its_last(cluster, terminal):
    top = terminal(*TOP)
    top.shows("there is no store")
    cluster.start(3)
    top.shows("3 of 3 up", "n0", "n1", "n2", "up, root", "memory 0 B of 192.0 MiB")

    ranks = cluster.writers([0, 1], {"drain": "lazy"})
    together(ranks, f"commit(s, 0, size={4 * MIB})")
    ranks[0]("w = vote(s, 1)")
    top.shows("1 step (4.0 MiB); 0 aborted, 1 pending", "4.0 MiB in 1 step", 'step 1 of "s" waits for rank 1')
    # The chart keeps the moment at which the step came in.
    wait_for(lambda: re.search(r"^in +.*[▁-█]", top.text(), re.MULTILINE), "a bar in the chart")
    ranks[1].kill()
    top.shows("1 aborted, 0 pending", "last abort", "rank 1")
    ranks[0].kill()

    cluster.lose(cluster.root())
    top.shows("2 of 3 up", "unreachable", "up, root", "1 step (4.0 MiB); 1 aborted")
    cli("down", "out")
    top.shows("servers    none")
    top.type("q")
    top.finish()


@pytest.mark.parametrize(
    ("ending", "status"), [("q", 0), ("\x03", 130), (signal.SIGTERM, 143), (signal.SIGINT, 130)], ids=repr
)
def test_it_gives_the_terminal_back(terminal, ending, status):
    top = terminal(*TOP)
    top.shows("q quits")
    assert not top.is_as_found()
    (top.type if isinstance(ending, str) else top.process.send_signal)(ending)
    top.finish(status)
    assert top.is_as_found()


def test_it_can_be_suspended_and_ends_with_its_terminal(terminal):
    top = terminal(*TOP)
    top.shows("there is no store")
    top.type("\x1a")
    wait_for(lambda: thread_states(top.process.pid) == {"T"}, "it to stop")
    assert top.is_as_found()
    top.screen.reset()
    top.process.send_signal(signal.SIGCONT)
    top.shows("q quits", "there is no store")
    assert not top.is_as_found()
    top.hang_up()
    assert top.process.wait() in (1, 128 + signal.SIGHUP)


def test_it_fits_any_size_and_scrolls(cluster, terminal):
    cluster.start(4)
    top = terminal(*TOP, size=(1, 1))
    top.shows("m")
    top.resize(40, 10)
    top.shows("servers 1 to 2 of 4", "n1")
    assert "n3" not in top.text() and "CLIENTS" not in top.text()
    top.type("\x1b[B" * 5)
    top.shows("servers 3 to 4 of 4", "n3")
    top.resize(120, 40)
    top.shows("n0", "n3", "CLIENTS")


def test_keys_work_while_a_server_is_silent_and_names_stay_text(spawn, terminal):
    server = spawn(["millpond", "serve", "out", "--node", "a\x1b]2;b\x07"])
    server.wait_for_output("serving")
    top = terminal(*TOP)
    top.shows(r"a\u{1b}]2;b\u{7}")
    assert top.screen.title == "" and "\x1b" not in cli("status", "out").stdout
    server.send_signal(signal.SIGSTOP)
    top.shows("unreachable")
    top.type("q")
    top.finish()


def test_without_a_terminal_it_prints_plain_views(puppet, spawn):
    assert "there is no store" in cli("top", "out", check=False).stderr
    assert cli("top", "out", "--interval=0", check=False).returncode == 2
    puppet().open(stream={"drain": "lazy"})("commit(s, 0)")
    view = cli(*TOP[1:]).stdout
    assert view.count("8.0 KiB in 1 step") == 1 and "up, root" in view and "\x1b" not in view
    assert cli(*TOP[1:], "--count=2").stdout.count("NODE") == 2
    spawn(["sh", "-c", f"{' '.join(TOP)} --count=1000000 | head -1"]).finish()
