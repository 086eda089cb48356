"""Progress of drains, completions, and the shell snippets of docs/watching.md."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from manual import blocks
from mishaps import MIB, together
from support import ROOT, cli, drained_steps, wait_for

pytest_plugins = ["puppets", "clusters", "terminals"]


@pytest.fixture
def stalled(cluster):
    """A store whose drain waits for a server that is stopped. Returns the root's flag, and that server."""
    cluster.start(3, failure_timeout=100, memory="128M")
    together(cluster.writers([0, 1, 2], {"drain": "lazy"}), f"commit(s, 0, size={48 * MIB}); store.close()")
    root = cluster.root()
    sleeper = cluster.servers[(root + 1) % 3]
    sleeper.send_signal(signal.SIGSTOP)
    return [f"--node=n{root}", "--failure-timeout=100"], sleeper


def test_a_long_drain_has_a_bar_on_a_terminal_and_lines_in_a_log(stalled, terminal, spawn):
    flags, sleeper = stalled
    shown, logged = terminal("millpond", "drain", "out", *flags), spawn(["millpond", "down", "out", *flags])
    shown.shows("draining [", " of 48.0 MiB in ")
    wait_for(lambda: logged.stderr or not logged.running(), "a line")
    sleeper.send_signal(signal.SIGCONT)
    shown.finish()
    assert shown.text().strip() == "out is drained"
    assert logged.finish() == "out is drained and down\n" and drained_steps("out", "s") == [0]
    for line in logged.stderr.splitlines():
        assert re.fullmatch(r"millpond: draining: [\d.]+ \w+ of 48.0 MiB in [\d.]+ s[ -~]*", line)


def test_a_short_drain_says_nothing_of_progress(crash):
    crash()
    assert cli("drain", "out").stderr == ""


def test_bash_completes_commands_and_flags_but_no_hidden_ones(terminal):
    Path("rc").write_text("PS1='$ '; source <(millpond completions bash)")
    Path("outlet").mkdir()
    bash = terminal("env", "HISTFILE=", "INPUTRC=/dev/null", "bash", "--noprofile", "--rcfile", "rc", "-i")
    bash.shows("$")
    # With `--launched-by` on offer, the last would be ambiguous.
    for typed, completed in [
        ("millpond doc\t--memory-d\t", "millpond doctor --memory-dir"),
        ("millpond top outl\t", "millpond top outlet"),
        ("millpond serve --l\t", "millpond serve --listen"),
    ]:
        bash.type(f"\x15{typed}")
        bash.shows(completed)
    bash.type("\x15millpond s\t\t")
    bash.shows("serve", "stage", "status")
    assert "supervise" not in bash.text()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_no_shell_is_told_of_hidden_commands(shell):
    script = cli("completions", shell).stdout
    assert "metrics" in script and not re.search("supervise|build-layer|launched-by", script)


def test_the_pages_shell_blocks_run(spawn, tmp_path):
    scripts = blocks("docs/watching.md", "sh")
    assert len(scripts) >= 5
    Path("simulate").write_text(
        f"#!{sys.executable}\nfrom mishaps import *\n"
        "with millpond.open('out') as store: commit(store.stream('s'), 0)"
    )
    os.chmod("simulate", 0o755)
    variables = {"HOME": tmp_path, "PYTHONPATH": ROOT / "tests"}
    try:
        said = spawn(["bash", "-euo", "pipefail", "-c", "\n".join(scripts)], env=variables).finish()
    finally:
        cli("down", "out", check=False)
    assert "millpond_has_root{" in Path("millpond.prom").read_text() and "is the root" in said
