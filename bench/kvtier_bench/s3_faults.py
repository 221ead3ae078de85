"""A proxy that makes an S3 server misbehave."""

import http.client
import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from kvtier_bench.errors import require

_REFUSALS = {
    "503": (503, "SlowDown"),
    "403": (403, "AccessDenied"),
    "409": (409, "ConditionalRequestConflict"),
    "501": (501, "NotImplemented"),
}
FAULTS = {
    *_REFUSALS,
    "silence",  # No answer until `heal`.
    "hang up",  # The connection closes, and the server never sees the request.
    "lost answer",  # The connection closes after the server has done the work.
    "short body",
    "flipped byte",
    "key errors",  # A batch delete gets 200, and deletes nothing.
}
Answer = tuple[int, dict[str, str], bytes]
"""The status, headers and body."""


class FaultyProxy:
    """Stands before an S3 server. Use it as a context manager, and give kvtier its `endpoint`."""

    def __init__(self, upstream: str) -> None:
        self.upstream = upstream.removeprefix("http://")
        self.requests: list[tuple[str, str]] = []
        """(method, path with its query), for each that arrived."""
        self.spoiled: Counter[str] = Counter()
        """By fault, the requests that would have gone otherwise without it."""
        self.stand_in: Callable[[str, str, bytes], Answer | None] = lambda *_: None
        """Is given each request's method, path and body, and may answer in the server's place."""
        self.expired_keys: Collection[str] = ()
        """Requests that are signed with one of these access keys get ExpiredToken."""
        self._lock = threading.Lock()
        self._healed = threading.Event()
        self._fault, self._times = "", 0.0
        self._methods: Collection[str] = ()
        self._within = ""
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.heal()
        self._server.shutdown()
        self._server.server_close()

    def fail(
        self,
        fault: str,
        *,
        times: float = math.inf,
        methods: Collection[str] = (),
        within: str = "",
    ) -> None:
        """Answer the next `times` requests with one of FAULTS: those of these methods, or of any,
        whose path has `within` in it."""
        require(fault in FAULTS, f"{fault!r} is not one of {', '.join(sorted(FAULTS))}")
        with self._lock:
            self._healed = threading.Event() if self._healed.is_set() else self._healed
            self._fault, self._times, self._methods = fault, times, methods
            self._within = within

    def heal(self) -> None:
        with self._lock:
            self._times = 0
            self._healed.set()

    def _next_fault(self, method: str, path: str) -> tuple[str, threading.Event]:
        with self._lock:
            self.requests.append((method, path))
            is_spared = self._within not in path or (self._methods and method not in self._methods)
            if self._times <= 0 or is_spared:
                return "", self._healed
            self._times -= 1
            return self._fault, self._healed

    def _count(self, fault: str) -> None:
        with self._lock:
            self.spoiled[fault] += 1


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    proxy: FaultyProxy


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError):  # The client gave up.
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _serve(self) -> None:
        proxy, size_bytes = self.server.proxy, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size_bytes)
        if len(body) < size_bytes:
            raise ConnectionResetError
        fault, healed = proxy._next_fault(self.command, self.path)
        if any(f"={key}/" in self.headers["Authorization"] for key in proxy.expired_keys):
            self._answer(400, {}, b"<Error><Code>ExpiredToken</Code></Error>")
        elif answer := proxy.stand_in(self.command, self.path, body):
            self._answer(*answer)
        elif fault in ("silence", "hang up", "lost answer"):
            proxy._count(fault)
            if fault == "silence":
                healed.wait()
            if fault == "lost answer":
                self._forward(body)
            self.close_connection = True
        elif fault in _REFUSALS:
            proxy._count(fault)
            status, code = _REFUSALS[fault]
            # Real servers echo parts of the request too.
            message = f"<Message>{self.headers['Authorization']}</Message>"
            self._answer(status, {}, f"<Error><Code>{code}</Code>{message}</Error>".encode())
        elif fault == "key errors" and self.path.endswith("?delete"):
            proxy._count(fault)
            keys = re.findall(rb"<Key>.*?</Key>", body)
            errors = b"".join(b"<Error>%s<Code>InternalError</Code></Error>" % key for key in keys)
            self._answer(200, {}, b"<DeleteResult>%s</DeleteResult>" % errors)
        else:
            status, headers, data = self._forward(body)
            if fault in ("short body", "flipped byte") and data and status < 300:
                proxy._count(fault)
            if fault == "flipped byte" and data:
                data = data[:-1] + bytes([data[-1] ^ 1])
            self._answer(status, headers, data, cut=fault == "short body" and bool(data))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _forward(self, body: bytes) -> Answer:
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with closing(http.client.HTTPConnection(self.server.proxy.upstream, timeout=60)) as server:
            server.request(self.command, self.path, body, headers)
            response = server.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            return response.status, headers, response.read()

    def _answer(
        self, status: int, headers: Mapping[str, str], data: bytes, cut: bool = False
    ) -> None:
        self.send_response_only(status)
        for name, value in {"content-length": str(len(data)), **headers}.items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if cut else data)
        # Only then. A close after a whole answer would spoil whichever request came next.
        self.close_connection = cut
