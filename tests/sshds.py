"""Hosts n01, n02 and so on, each an OpenSSH server on loopback, in a network namespace of their own."""

import getpass
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from mishaps import OWN_MOUNTS
from networks import Machine
from support import wait_for

SERVER = """
ListenAddress 127.0.0.1:{port}
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
StrictModes no
PidFile none
SetEnv MILLPOND_NODE={host} "PATH={path}"
"""
CLIENT = """
Host *
    HostName 127.0.0.1
    IdentityFile {folder}/key
    StrictHostKeyChecking no
    UserKnownHostsFile /dev/null
    LogLevel ERROR
"""


class Hosts(Machine):
    """Its commands find an `ssh` that leads to them. Any other name leads to a port where nothing listens."""

    def __init__(self, spawn, folder, variables):
        super().__init__(spawn, variables | {"PATH": f"{folder}:{os.environ['PATH']}"})
        self._folder, self._daemons = folder, {}
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        ports = "".join(f"Host n0{number}\n    Port 220{number}\n" for number in range(1, 10))
        (folder / "config").write_text(ports + CLIENT.format(folder=folder))
        ssh = shlex.join([shutil.which("ssh"), "-F", str(folder / "config"), "-l", getpass.getuser()])
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {ssh} "$@"\n')
        (folder / "ssh").chmod(0o755)

    def boot(self, host, hidden=None):
        """That host does not see what is in the folder `hidden`."""
        file = self._folder / host
        file.write_text(
            SERVER.format(port=f"220{host[-1]}", folder=self._folder, host=host, path=os.environ["PATH"])
        )
        hide = f"mount -t tmpfs none {shlex.quote(str(hidden))}" if hidden else ""
        script = (
            f'mount -t tmpfs none /run; mkdir -m 755 /run/sshd; {hide}\nexec /usr/sbin/sshd -D -e -f "$0"'
        )
        daemon = self._daemons[host] = self.start(*OWN_MOUNTS, "sh", "-ec", script, file)
        wait_for(lambda: "Server listening" in daemon.stderr or not daemon.running(), "sshd")
        assert daemon.running(), daemon.stderr

    def tasks(self, host=r"n\d+"):
        return self.having(rf"MILLPOND_NODE={host}")

    def lose(self, host, folders):
        self._daemons[host].kill()
        self.strike(self.tasks(host), folders)

    def pause(self, host):
        self._daemons[host].send_signal(signal.SIGSTOP)

    def launchers(self):
        return [pid for pid in self.processes() if name_of(pid) in ("ssh", "mpirun", "mpirun.mpich")]


def name_of(pid):
    try:
        return Path(f"/proc/{pid}/comm").read_text().strip()
    except OSError:
        return None


@pytest.fixture
def hosts(spawn, mpi_variables, tmp_path_factory):
    """With three of them up."""
    variables = mpi_variables | {"MILLPOND_MEMORY": "16M", "MILLPOND_FAILURE_TIMEOUT": "3s"}
    variables |= {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    with Hosts(spawn, tmp_path_factory.mktemp("ssh"), variables) as hosts:
        for host in ("n01", "n02", "n03"):
            hosts.boot(host)
        yield hosts
