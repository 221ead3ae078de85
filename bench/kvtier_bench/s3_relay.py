"""A relay to put before an S3 server, which notes its requests and can stall."""

import contextlib
import re
import socket
import threading
import time
from urllib.parse import urlsplit

from kvtier_bench.daemon import TIMEOUT_SECONDS

_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (/[!-~]*) HTTP/1")


class Relay:
    """Passes TCP through, and nothing at all while `flowing` is clear."""

    def __init__(self, endpoint: str, delay_seconds: float = 0.0) -> None:
        """Each request waits for `delay_seconds`."""
        self._delay_seconds = delay_seconds
        self.lead_to(endpoint)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.flowing = threading.Event()
        self.flowing.set()
        self.requests: list[tuple[str, str]] = []
        """The method and path of each that has passed."""
        threading.Thread(target=self._accept, daemon=True).start()

    def lead_to(self, endpoint: str) -> None:
        """Connections that are open stay where they are, as after a change in DNS."""
        parts = urlsplit(endpoint)
        self._upstream = parts.hostname or "", parts.port or 80

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(self._upstream, TIMEOUT_SECONDS)
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError), source:
            while (data := source.recv(2**20)) and self.flowing.wait():
                if request := _REQUEST.match(data):
                    self.requests.append((request[1].decode(), request[2].decode()))
                    time.sleep(self._delay_seconds)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
