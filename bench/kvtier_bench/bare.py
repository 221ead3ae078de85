"""The limits of a remote transfer: one stream from another process, plain or under TLS."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator

import numpy as np

from kvtier._sockets import TlsSession
from kvtier.wire.deadline import Deadline
from kvtier.wire.security.tls import Identity, read_pem, socket_context
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.sockets.blocking import BlockingSocket
from kvtier_bench.daemon import TIMEOUT_SECONDS
from kvtier_bench.errors import require
from kvtier_bench.stats import timed

Limit = Callable[[], float]
"""Moves the bytes once, into a touched, contiguous buffer, and returns the seconds."""

_TCP_SENDER = """
import socket, sys
data = bytearray(b"x") * int(sys.argv[2])
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as peer:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while peer.recv(1):
        peer.sendall(data)
"""
_TLS_SENDER = f"import sys, {__name__} as bare; bare.send_under_tls(*sys.argv[1:])"


@contextlib.contextmanager
def tcp_limit(size_bytes: int) -> Iterator[Limit]:
    """One `sendall`, and `recv_into`."""
    target = np.full(size_bytes, 1, np.uint8).data
    with _sender(_TCP_SENDER, size_bytes) as peer:

        def transfer() -> None:
            peer.sendall(b"?")
            rest = target
            while rest:
                received_bytes = peer.recv_into(rest)
                require(received_bytes > 0, "the sender of the bare TCP transfer has died")
                rest = rest[received_bytes:]

        transfer()
        yield lambda: timed(transfer)[1].seconds


@contextlib.contextmanager
def tls_limit(size_bytes: int, certificate: str, key: str) -> Iterator[Limit]:
    """One native call at each end, with the bulk socket's cipher and its batches of records."""
    target = np.full(size_bytes, 1, np.uint8).data
    with _sender(_TLS_SENDER, size_bytes, certificate, key) as raw:
        (peer := BlockingSocket(raw)).configure()
        peer.start_tls(socket_context(is_server=False), "", Deadline.after(TIMEOUT_SECONDS))

        def transfer() -> None:
            peer.send_now(b"?")
            _move(peer, IoVector.over([target], receive=True))

        transfer()
        yield lambda: timed(transfer)[1].seconds


def send_under_tls(port: str, size_bytes: str, certificate: str, key: str) -> None:
    data = bytearray(b"x") * int(size_bytes)
    identity = Identity(read_pem("certificate", certificate), read_pem("key", key))
    (peer := BlockingSocket(socket.create_connection(("127.0.0.1", int(port))))).configure()
    peer.tls = TlsSession(socket_context(is_server=True, identity=identity))
    while events := peer.tls.handshake(peer.raw.fileno()):
        peer.poll(events, None)
    with contextlib.suppress(ConnectionError):
        while peer.receive_some(1, Deadline.after(float("inf"))):
            _move(peer, IoVector.over([data], receive=False))


def _move(peer: BlockingSocket, vector: IoVector) -> None:
    while not vector.is_done:
        moved_bytes = peer.pump(vector, TIMEOUT_SECONDS, TIMEOUT_SECONDS)
        require(moved_bytes > 0, "the bare TLS transfer has stalled")


@contextlib.contextmanager
def _sender(program: str, *arguments: object) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(TIMEOUT_SECONDS)
        words = map(str, (listener.getsockname()[1], *arguments))
        process = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", program, *words]))
        cleanup.callback(process.kill)
        yield cleanup.enter_context(listener.accept()[0])
