"""service.py STORE: an analysis service. Send it a step's number on a line, and it answers with the mean."""

import select
import socket
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import millpond

POLL_SECONDS = 0.02


def main(path: str) -> None:
    with millpond.open(path) as store, ThreadPoolExecutor(max_workers=1) as queue:
        field = store.stream("field")

        def mean_of(number: int) -> float:
            return float(field[number]["x"][...].mean())

        class Connection(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                for line in self.rfile:
                    self.wfile.write(b"%r\n" % queue.submit(mean_of, int(line)).result())

        # Leaving this block waits until the clients that still have a connection have moved on.
        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Connection) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            address = "{}:{}".format(*server.server_address)
            with store.service("mean", address) as service:
                print(address, flush=True)
                service.ready()
                serve_until_retired(service, queue)
            server.shutdown()


def serve_until_retired(service: millpond.Service, queue: ThreadPoolExecutor) -> None:
    """Or until the standard input ends."""
    while not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
        if service.retiring():
            # This comes after every request that is in the queue now.
            queue.submit(service.emptied).result()
            if service.wait_stop():
                return


if __name__ == "__main__":
    main(sys.argv[1])
