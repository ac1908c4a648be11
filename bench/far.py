"""A relay on loopback that makes a server seem far away. It runs as a process of its own.

Each request is held for the latency, and each connection may have a limited rate each way. Bodies
are spliced, which takes little processor time from what is being measured. It prints its port, and
then for each line that it reads, the bytes of the replies and the number of requests so far.
"""

import argparse
import contextlib
import fcntl
import math
import os
import random
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator

PIECE = 256 << 10
HEAD_END = b"\r\n\r\n"
HOLD_SECONDS = 10


class Meter:
    """Holds whoever shares it to a rate, in bytes a second."""

    def __init__(self, rate: float) -> None:
        self.rate, self.lock, self.passed, self.busy_until = rate, threading.Lock(), 0, 0.0

    def pay_for(self, count: int) -> None:
        with self.lock:
            self.passed += count
            # A sleep that overran is made up for, within a few milliseconds.
            start = max(self.busy_until, time.monotonic() - 0.004)
            until = self.busy_until = start + count / self.rate
        if (wait := until - time.monotonic()) > 0:
            time.sleep(wait)


@contextlib.contextmanager
def pipe() -> Iterator[tuple[int, int]]:
    ends = os.pipe()
    fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, PIECE)
    try:
        yield ends
    finally:
        os.close(ends[0])
        os.close(ends[1])


def splice(
    source: socket.socket, sink: socket.socket, ends: tuple[int, int], left: float, *meters: Meter
) -> None:
    while left and (count := os.splice(source.fileno(), ends[1], int(min(PIECE, left)))):
        left -= count
        for meter in meters:
            meter.pay_for(count)
        while count:
            count -= os.splice(ends[0], sink.fileno(), count)


def read_head(client: socket.socket) -> bytes:
    """Leaves the body unread. Empty if the client has gone."""
    head = b""
    while not head.endswith(HEAD_END):
        if not (seen := client.recv(4096, socket.MSG_PEEK)):
            return b""
        before, end, _ = (head + seen).partition(HEAD_END)
        head += client.recv(len(before + end) - len(head))
    return head


class Relay:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.total, self.dice = options, Meter(options.total), random.Random(0)
        self.count = 0

    def requests(self, client: socket.socket, server: socket.socket) -> None:
        own = Meter(self.options.each)
        with contextlib.suppress(OSError), pipe() as ends:
            while head := read_head(client):
                self.count += 1
                is_held = self.dice.random() < self.options.held
                time.sleep(HOLD_SECONDS if is_held else self.options.latency)
                server.sendall(head)
                length = re.search(rb"\ncontent-length: *(\d+)", head, re.IGNORECASE)
                splice(client, server, ends, int(length[1]) if length else 0, own)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def replies(self, client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError), client, server, pipe() as ends:
            splice(server, client, ends, math.inf, self.total, Meter(self.options.each))
            client.shutdown(socket.SHUT_RDWR)

    def serve(self, listener: socket.socket) -> None:
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", self.options.port))
            for end in ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for work in (self.requests, self.replies):
                threading.Thread(target=work, args=ends, daemon=True).start()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int, help="the server's")
    parser.add_argument("--latency", type=float, default=0.020, help="seconds")
    parser.add_argument("--total", type=float, default=math.inf, help="bytes a second of replies")
    parser.add_argument("--each", type=float, default=math.inf, help="the same of a connection")
    parser.add_argument("--held", type=float, default=0, help="the share of requests held for 10 s")
    relay = Relay(parser.parse_args())
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    threading.Thread(target=relay.serve, args=(listener,), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    for _ in sys.stdin:
        print(relay.total.passed, relay.count, flush=True)
