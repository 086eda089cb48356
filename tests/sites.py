"""The `sites` fixture: `forward` and `receive` on loopback, and a link between them that can fail."""

import math
import re
import signal
import socket
import threading
from contextlib import suppress
from functools import cache

import pytest

from support import cli, wait_for


class Sites:
    """Stores go by their paths. The sender's is "out" unless another is given."""

    def __init__(self, spawn):
        self._spawn = spawn
        self.key = cache(lambda path: cli("key", path).stdout.strip())

    def start(self, verb, path, *words):
        return self._spawn(["millpond", verb, path, *words, "--memory=64M"])

    def receive(self, path="in", *flags, sender="out"):
        """A receiver that accepts connections. Its `site` is what `--to` takes."""
        process = self.start("receive", path, "--from", self.key(sender), "--accept=127.0.0.1:0", *flags)
        process.port = port_of(process)
        process.site = f"{self.key(path)}@127.0.0.1:{process.port}"
        return process

    def forward(self, site, *words):
        return self.start("forward", "out", "--to", site, *(words or ["s"]))


def port_of(process):
    def found():
        assert process.running(), process.stderr
        return re.search(r"accepting connections on 127\.0\.0\.1:(\d+)", process.stderr)

    return int(wait_for(found, "it to accept connections")[1])


def stop(receiver):
    receiver.send_signal(signal.SIGTERM)
    receiver.finish()


class Relay:
    """Passes connections to its `port` on to `target`, and counts their bytes.

    It drops all connections when `bytes` reaches `break_at`, and passes nothing on while it is `mute`.
    From `hold_at` on it reads nothing more.
    """

    def __init__(self, target):
        self.target, self.bytes, self.break_at, self.mute, self.sample = target, 0, None, False, b""
        self.hold_at = None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets, self._lock = [], threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                try:
                    far = socket.create_connection(("127.0.0.1", self.target))
                except OSError:
                    near.close()
                    continue
                with self._lock:
                    self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                if not self.mute:
                    sink.sendall(data)
                with self._lock:
                    self.bytes += len(data)
                    self.sample += data[: (1 << 20) - len(self.sample)]
                    is_due = self.break_at is not None and self.bytes >= self.break_at
                    self.break_at = None if is_due else self.break_at
                if is_due:
                    self.cut()
                wait_for(lambda: self.bytes < (self.hold_at or math.inf), "the relay to go on")
        if not self.mute:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        with self._lock:
            sockets, self._sockets = self._sockets, []
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.hold_at = None
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()


@pytest.fixture
def sites(spawn):
    return Sites(spawn)


@pytest.fixture
def relay():
    made = Relay(None)
    yield made
    made.close()
