"""A relay on loopback that makes a server seem far away. It runs as a process of its own.

Each request is held for the latency. Replies are spliced, which takes little processor time from
what is being measured, and may share a limited rate. It prints its port, and then for each line
that it reads, the bytes of the replies so far.
"""

import contextlib
import fcntl
import os
import socket
import sys
import threading
import time

LATENCY = 0.020
PIECE = 256 << 10


class Relay:
    def __init__(self, port: int, rate: float) -> None:
        self.port, self.rate = port, rate
        self.lock, self.sent, self.busy_until = threading.Lock(), 0, 0.0

    def requests(self, client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while request := client.recv(PIECE):
                if request.startswith((b"GET ", b"HEAD ", b"PUT ", b"POST ")):
                    time.sleep(LATENCY)
                server.sendall(request)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def replies(self, client: socket.socket, server: socket.socket) -> None:
        reader, writer = os.pipe()
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, PIECE)
        with contextlib.suppress(OSError), client, server:
            while count := os.splice(server.fileno(), writer, PIECE):
                self.pay_for(count)
                while count:
                    count -= os.splice(reader, client.fileno(), count)
            client.shutdown(socket.SHUT_RDWR)
        os.close(reader)
        os.close(writer)

    def pay_for(self, count: int) -> None:
        with self.lock:
            self.sent += count
            # A sleep that overran is made up for, within a few milliseconds.
            start = max(self.busy_until, time.monotonic() - 0.004)
            until = self.busy_until = start + count / self.rate
        if (wait := until - time.monotonic()) > 0:
            time.sleep(wait)

    def serve(self, listener: socket.socket) -> None:
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", self.port))
            for end in ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for work in (self.requests, self.replies):
                threading.Thread(target=work, args=ends, daemon=True).start()


if __name__ == "__main__":
    relay = Relay(int(sys.argv[1]), float(sys.argv[2]))
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    threading.Thread(target=relay.serve, args=(listener,), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    for _ in sys.stdin:
        print(relay.sent, flush=True)
