"""An HTTP proxy on loopback that injects faults, and counts requests and bytes.

A fault is a function that is given the `Exchange` and answers it in place of `forward`.
"""

import contextlib
import dataclasses
import http.client
import http.server
import sys
import threading
import urllib.parse


class Server(http.server.ThreadingHTTPServer):
    """Serves on a free loopback port for as long as its `with` block lasts."""

    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        # Clients time out and are killed here.
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class Handler(http.server.BaseHTTPRequestHandler):
    """Calls `answer` with the body of each request that arrives whole."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def receive(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) == length:
            self.answer(body)
        else:
            self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = receive

    def reply(self, status, headers=(), body=b""):
        headers = {name.title(): value for name, value in dict(headers).items()}
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, code):
        """With an error document of the kind that S3 and Google Cloud Storage share."""
        text = f"<Error><Code>{code}</Code><Message>{self.responses[status][0]}.</Message></Error>"
        self.reply(status, {"Content-Type": "application/xml"}, text.encode())

    def log_message(self, *_):
        pass


@dataclasses.dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage = dataclasses.field(repr=False)
    uploaded: int
    downloaded: int = 0
    # The server's, once it has answered.
    status: int | None = None


@dataclasses.dataclass
class Rule:
    fault: object
    when: object
    times: float
    skip: int
    hits: int = 0

    def takes(self, request):
        if self.hits >= self.times or not self.when(request):
            return False
        self.skip -= 1
        self.hits += self.skip < 0
        return self.skip < 0


class Exchange(Handler):
    def answer(self, body):
        self.body = body
        self.record = Request(self.command, self.path, self.headers, len(body))
        with self.server.lock:
            self.server.requests.append(self.record)
            taken = next((rule for rule in self.server.rules if rule.takes(self.record)), None)
        (taken.fault if taken else forward)(self)

    def ask_server(self):
        """The Host header goes unchanged, so the client's signature still holds."""
        with contextlib.closing(http.client.HTTPConnection(self.server.target)) as connection:
            connection.request(self.command, self.path, self.body, dict(self.headers))
            response = connection.getresponse()
            body = response.read()
        self.record.status, self.record.downloaded = response.status, len(body)
        per_hop = ("transfer-encoding", "connection")
        headers = {k.title(): v for k, v in response.getheaders() if k.lower() not in per_hop}
        return response.status, {"Content-Length": len(body), **headers}, body


class Proxy(Server):
    def __init__(self, endpoint):
        super().__init__(Exchange)
        self.target = urllib.parse.urlsplit(endpoint).netloc
        self.reset()

    def reset(self):
        """Forgets the faults and the counts."""
        with self.lock:
            self.rules, self.requests = [], []

    def inject(self, fault, when=lambda request: True, times=float("inf"), skip=0):
        """Of the requests that `when` picks, lets `skip` pass and gives `times` to the fault."""
        rule = Rule(fault, when, times, skip)
        with self.lock:
            self.rules.append(rule)
        return rule

    def answered(self, when=lambda request: True):
        """The requests that the server has answered."""
        with self.lock:
            return [request for request in self.requests if request.status and when(request)]

    def uploaded(self, when=lambda request: True):
        return sum(request.uploaded for request in self.answered(when))

    def downloaded(self, when=lambda request: True):
        return sum(request.downloaded for request in self.answered(when))


def forward(exchange):
    exchange.reply(*exchange.ask_server())


def refuse(status, code):
    return lambda exchange: exchange.refuse(status, code)


def hold(wait):
    """Forwards the request once `wait` returns."""

    def fault(exchange):
        wait()
        forward(exchange)

    return fault


def drop(exchange):
    """The request never reaches the server, and the connection closes."""
    exchange.close_connection = True


def hang(exchange):
    """The request never reaches the server, and nothing is said until the client leaves."""
    exchange.rfile.read()
    drop(exchange)


def lose_reply(exchange):
    exchange.ask_server()
    drop(exchange)


def withhold_reply(exchange):
    exchange.ask_server()
    hang(exchange)


def cut_reply(exchange):
    """Half of the body arrives, and the connection closes."""
    status, headers, body = exchange.ask_server()
    exchange.reply(status, headers, body[: len(body) // 2])
    drop(exchange)


def stall_reply(exchange):
    cut_reply(exchange)
    hang(exchange)
