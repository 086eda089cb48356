"""Clients that write steps and ask the analysis service about them. They never try a request again."""

import collections
import contextlib
import itertools
import socket
import threading
from pathlib import Path

import numpy as np

import millpond

CLIENTS = 3


class Load:
    """It runs during a `with` block."""

    def __init__(self, path: Path, **settings: str) -> None:
        self._path, self._settings = path, settings
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(first,)) for first in range(CLIENTS)]
        # For each client, by the service's address.
        self.answers = [collections.Counter[str]() for _ in range(CLIENTS)]
        self.failures: list[Exception] = []

    def __enter__(self) -> "Load":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _run(self, first: int) -> None:
        try:
            with millpond.open(self._path, **self._settings) as store, contextlib.ExitStack() as connection:
                self._work(store, first, connection)
        except Exception as error:
            self.failures.append(error)

    def _work(self, store: millpond.Store, first: int, connection: contextlib.ExitStack) -> None:
        field, connected_to = store.stream("field"), None
        for number in itertools.count(first, CLIENTS):
            with field.write(number) as w:
                w.put("x", np.full(4096, float(number)))
            w.wait()

            (address,) = store.lookup("mean")
            if address != connected_to:
                connection.close()
                host, port = address.split(":")
                link = connection.enter_context(socket.create_connection((host, int(port))))
                answers, connected_to = connection.enter_context(link.makefile()), address
            link.sendall(b"%d\n" % number)
            if (answer := answers.readline()) != f"{float(number)}\n":
                raise ValueError(f"{address} answered {answer!r} about step {number}")
            self.answers[first][address] += 1
            if self._stopping.wait(0.005):
                return
