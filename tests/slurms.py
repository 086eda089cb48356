"""A Slurm cluster of Debian's daemons, in a network namespace of its own."""

import os
import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from networks import Machine
from support import process_stat, wait_for

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
TmpFS={folder}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=pmix
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
MailProg=/bin/true
NodeName=n[1-{count}] NodeHostname={host} NodeAddr=127.0.0.1 Port=[7001-700{count}] CPUs=2 RealMemory=1000
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm(Machine):
    """Nodes n1, n2 and so on, which share this machine's name and folders."""

    def __init__(self, spawn, folder, count, variables):
        super().__init__(spawn, {"SLURM_CONF": folder / "slurm.conf", **variables})
        self._folder, self.nodes = folder, [f"n{number + 1}" for number in range(count)]
        host = os.uname().nodename.partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder, count=count))
        (folder / "munge.key").write_bytes(os.urandom(64))

    def boot(self):
        files = [f"--{name}-file={self._folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self.start(
            "/usr/sbin/munged", "--foreground", "--force", f"--socket={self._folder}/munge.socket", *files
        )
        wait_for((self._folder / "munge.socket").exists, "munged")
        self.start("/usr/sbin/slurmctld", "-D")
        self._daemons = {node: self.start("/usr/sbin/slurmd", "-D", "-N", node) for node in self.nodes}
        idle = f"{len(self.nodes)} idle\n"
        wait_for(lambda: self.output("sinfo", "-h", "-o%D %t", check=False) == idle, "the nodes")

    def submit(self, script, *options):
        """A script without a first line of its own gets one."""
        Path("job.sh").write_text(script if script.startswith("#!") else f"#!/bin/bash\nset -eu\n{script}")
        return Batch(
            self, self.output("sbatch", "--parsable", "--output=job.log", *options, "job.sh").strip()
        )

    def tasks(self, node=r"n\d"):
        """The ids of what jobs run there."""
        return self.having(f"SLURMD_NODENAME={node}")

    def lose(self, node, folders, is_noticed=True):
        """Everything on the node stops at once, and its memory is gone."""
        tasks = self.tasks(node)
        parents = {int(process_stat(pid)[1]) for pid in tasks} & set(self.processes())
        self.strike([self._daemons[node].pid, *parents, *tasks], folders)
        if is_noticed:
            self.mark_down(node)

    def mark_down(self, node):
        self.output("scontrol", "update", f"nodename={node}", "state=down", "reason=lost")


class Batch:
    def __init__(self, slurm, number):
        self._slurm, self.id = slurm, number

    @property
    def log(self):
        return Path("job.log").read_text() if Path("job.log").exists() else ""

    def _state(self):
        shown = self._slurm.output("scontrol", "show", "job", self.id)
        return re.search(r"JobState=(\w+)", shown)[1]

    def running(self):
        return self._state() in ("PENDING", "RUNNING", "COMPLETING")

    def wait_for_output(self, text):
        wait_for(lambda: text in self.log or not self.running(), repr(text))
        assert text in self.log, self.log

    def finish(self, state="COMPLETED"):
        """Its log, once it has ended and left no process."""
        wait_for(lambda: not self.running(), "the job's end", timeout=100)
        assert self._state() == state, self.log
        wait_for(lambda: not self._slurm.tasks(), "the job's processes to end")
        return self.log


@pytest.fixture
def slurm(spawn, mpi_variables, tmp_path_factory):
    """slurm(count) starts that many nodes."""
    # Open MPI would take the nodes for one, and share memory between them.
    variables = mpi_variables | {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    with ExitStack() as clusters:

        def slurm(count):
            cluster = clusters.enter_context(Slurm(spawn, tmp_path_factory.mktemp("slurm"), count, variables))
            cluster.boot()
            return cluster

        yield slurm
    # pytest shows this for a test that failed.
    print(Batch(None, None).log)
