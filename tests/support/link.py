"""A network on loopback that a test can stall or cut."""

import contextlib
import socket
import socketserver
import threading
from urllib.parse import urlsplit


class Link(socketserver.ThreadingTCPServer):
    """The network between Tender and MinIO, which a test can stall or cut."""

    daemon_threads = True

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), None)
        self.target = ("127.0.0.1", urlsplit(endpoint).port)
        self.is_cut = False
        self.flowing = threading.Event()
        self.flowing.set()
        self.has_stalled = threading.Event()

    def finish_request(self, client, _):
        with socket.create_connection(self.target) as server:
            replies = threading.Thread(target=self.relay, args=(server, client), daemon=True)
            replies.start()
            self.relay(client, server)
            replies.join()

    def relay(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.is_cut:
                if not self.flowing.is_set():
                    self.has_stalled.set()
                    self.flowing.wait()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
