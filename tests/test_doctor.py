"""`millpond doctor` on sound and on broken set-ups."""

import json
import os
import re
import shutil
import signal
import socket
from pathlib import Path

import pytest

from mishaps import OWN_MOUNTS, UNPRIVILEGED, snapshot
from preloading import LIBRARY
from support import cli

pytest_plugins = ["puppets", "clusters"]

AS_USER = "unshare --user --map-user=1500"
LOGIND = """
    mount -t tmpfs none /run && mount -t tmpfs none /etc/systemd &&
    mkdir -p /run/systemd/seats /run/systemd/users /etc/systemd/logind.conf.d
"""


@pytest.fixture
def doctor(spawn):
    """doctor(script, *prefix) gives the findings that are not ok, as lines. `$D` is the command."""

    def doctor(script="$D out", *prefix):
        process = spawn([*prefix, "bash", "-c", script], env={"D": "millpond doctor --json"})
        status = process.wait()
        assert process.stdout, process.stderr
        findings = json.loads(process.stdout)
        assert status == any(finding["verdict"] == "failure" for finding in findings)
        assert all((finding["verdict"] == "ok") == (not finding["change"]) for finding in findings)
        lines = ["{verdict} {check}: {text} -> {change}".format(**finding) for finding in findings]
        return "\n".join(line for line in lines if not line.startswith("ok"))

    return doctor


def test_a_sound_set_up_passes_and_is_left_as_it_was(tmp_path, memory_dir):
    said = cli("doctor", "new/out", "--memory=8M", "--spill=1M", "--spill-dir=spill").stdout
    for check in ["settings", "memory", "limits", "store", "servers", "network", "fabric", "preload"]:
        assert re.search(f"^ok +{check} ", said, re.MULTILINE), said
    assert "no store here yet" in said and said.splitlines()[-1].startswith("0 failures")
    assert not re.search(r"^\w+ +store ", cli("doctor").stdout, re.MULTILINE)
    assert os.listdir(tmp_path) == os.listdir(memory_dir) == []


BROKEN = {
    "a bad variable": ("MILLPOND_COPIES=9 $D", "failure settings: MILLPOND_COPIES.*-> correct or unset"),
    "a misspelt one": ("MILLPOND_MEMROY=1G $D", 'warning settings: .*did you mean "MILLPOND_MEMORY"'),
    "too many copies": ("SLURM_JOB_NUM_NODES=1 $D --copies=3", "warning settings: copies is 3.*lower copies"),
    "a contact": ("touch c; $D --contact=c", "failure settings: .*not a contact"),
    "too much memory": ("$D --memory=900T", "failure memory: .*does not fit.*-> lower the setting memory"),
    "address space": ("ulimit -v 4000000; $D --memory=2G", "failure memory: .*raise `ulimit -v`"),
    "few files": ("ulimit -n 100; $D", "warning limits: only 100 open files.*ulimit -n"),
    "small files": ("ulimit -f 2000; $D", "warning limits: .*2.0 MiB.*ulimit -f"),
    "memory in a file": (
        "touch f; $D --memory-dir=f/m",
        "failure memory: cannot make a folder.*set memory_dir",
    ),
    "spill in a file": ("touch f; $D --spill=1G --spill-dir=f", "failure spill: .*set spill_dir"),
    "spill in memory": (
        "MILLPOND_SPILL= $D --spill-dir=$MILLPOND_MEMORY_DIR",
        "warning spill: the tier is off.*tmpfs",
    ),
    "a store that is a file": ("touch f; $D f", "failure store: cannot make a folder"),
    "a store in memory": ("$D $MILLPOND_MEMORY_DIR/out", "warning store: .*tmpfs.*lost with this node"),
    "a long name": (f"$D {'n' * 300}", "failure store: .*too long"),
    "a long path": (
        f"$D {('n' * 199 + '/') * 19}",
        "warning store: its path leaves only|failure store: a path of",
    ),
    "a damaged store": (
        "mkdir -p out/.millpond; touch out/.millpond/format; $D out",
        "failure servers: .*format",
    ),
    "no such interface": (
        "$D --listen=nothing0",
        'failure network: .*"nothing0".*-> set listen to one of .*lo',
    ),
    "loopback for many": ("SLURM_JOB_NUM_NODES=2 $D --listen=lo", "failure network: .*job spans hosts"),
    "no provider": (
        "FI_PROVIDER=nothing $D --transport=fabric",
        "warning fabric: bytes travel by TCP.*FI_PROVIDER",
    ),
}


@pytest.mark.parametrize(("script", "finding"), BROKEN.values(), ids=BROKEN)
def test_what_is_broken_is_named_with_what_to_change(doctor, script, finding):
    assert re.search(finding, found := doctor(script)), found


MOUNTED = {
    "a small tmpfs": (
        "mkdir m; mount -t tmpfs -o size=8M none m; $D --memory-dir=m",
        "warning memory: .*little room",
    ),
    "a full tmpfs": (
        "mkdir m; mount -t tmpfs -o size=64K none m; $D --memory-dir=m",
        "failure memory: .*make room",
    ),
    "a read-only store": ("mkdir out; mount -t tmpfs -o ro none out; $D out", "failure store: .*Read-only"),
    "a control group": (
        "mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory;"
        "(cd /sys/fs/cgroup; echo 16777216 | tee memory.max > memory/memory.limit_in_bytes); $D --memory=15M",
        "warning memory: .*16.0 MiB that this control group has.*lower memory",
    ),
}


@pytest.mark.parametrize(("script", "finding"), MOUNTED.values(), ids=MOUNTED)
def test_broken_mounts_are_named(doctor, script, finding):
    assert re.search(finding, found := doctor(script, *OWN_MOUNTS)), found


@pytest.mark.parametrize(
    ("set_up", "warns"),
    [
        ("true", True),
        ("echo '#RemoveIPC=no' > logind.conf", False),
        ("echo RemoveIPC=no > logind.conf; echo 'RemoveIPC = yes' > logind.conf.d/site.conf", True),
        ("echo RemoveIPC=yes > logind.conf; echo RemoveIPC=no > logind.conf.d/site.conf", False),
        (
            "echo NAME=ada > /run/systemd/users/1500; mount -t tmpfs none /var/lib;"
            "mkdir -p /var/lib/systemd/linger; touch /var/lib/systemd/linger/ada",
            False,
        ),
    ],
)
def test_removeipc_is_read_as_logind_reads_it(doctor, set_up, warns):
    found = doctor(f"{LOGIND.strip()} && (cd /etc/systemd && {set_up}) && {AS_USER} $D", *OWN_MOUNTS)
    assert ("RemoveIPC" in found) == warns, found


def test_a_folder_of_somebody_elses_and_a_port_in_use(doctor):
    Path("theirs").mkdir(0o555)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        found = doctor(f"$D theirs/out --listen=127.0.0.1:{taken.getsockname()[1]}", *UNPRIVILEGED)
    assert re.search("failure store: .*theirs: Permission denied", found)
    assert re.search("failure network: .*in use.*free port", found)


def test_missing_preload_libraries(doctor):
    shutil.copy(LIBRARY.with_name("millpond"), ".")
    Path("libmillpond_rank.so").write_text("not one")
    found = doctor("./$D")
    assert re.search(
        "warning preload: --posix cannot work: libmillpond_posix.so is not at .*make install", found
    )
    assert "libmillpond_rank.so cannot be read as a library" in found


def test_a_leftover_is_named_and_kept(doctor, crash, memory_dir):
    crash(memory="4M")
    before = snapshot("out"), snapshot(memory_dir)
    assert re.search(r"warning leftovers: .*1 undrained step \(8.0 KiB\).*millpond drain", doctor())
    assert "memory is held by 1 buffer" in doctor("$D other")
    assert (snapshot("out"), snapshot(memory_dir)) == before


def test_a_server_that_does_not_answer(doctor, cluster):
    cluster.start(2)
    assert "2 servers can be reached" in cli("doctor", "out", "--node=n0").stdout
    cluster.servers[1].send_signal(signal.SIGSTOP)
    assert re.search(
        r"failure servers: the server on n1 .* does not answer at 127.0.0.1:.*millpond recover", doctor()
    )
