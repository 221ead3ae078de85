"""Moves a Unix socket's bytes into memory that only its two ends map. See native/sockets/ring.h.

The daemon answers with `DECLINED`, or with `AGREED` and a new memfd, whose size is sealed. The
worker answers that with `DECLINED` or `AGREED`. Unless both agree, the socket stays as it was.

Before it agrees, the worker takes the file's pages and seals it against holes. The daemon checks
both. So the worker pays for the memory, however long it keeps it, and can't make the daemon's
copies fault or wait.

A ring starts as zeros and is never reused. The daemon keeps its own positions, and copies a frame
out before it reads it, so a worker can spoil only its own tenant's KV. Past a tenant's limit of
rings, or before Linux 5.1, the socket carries the bytes itself.
"""

import contextlib
import os
import select
import socket

import numpy as np

from kvtier import _native, _sockets, memfd
from kvtier.wire.deadline import Deadline
from kvtier.wire.forks import no_fork
from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.sockets.base import END_OF_FILE
from kvtier.wire.sockets.blocking import BlockingSocket

RING_BYTES = 2 * 2**20
"""For both directions together. The half that is in use stays in the processor's cache."""
AGREED, DECLINED = b"\0", b"\1"


async def offer_ring(peer: AsyncSocket) -> None:
    """The daemon's end."""
    fd = memfd.create_sealed("kvtier-ring", RING_BYTES, seals=0)
    try:
        ring = _map(fd, is_daemon=True)
        socket.send_fds(peer.raw, [AGREED], [fd])
        if await peer.receive(1) == AGREED:
            is_sealed = memfd.seals_of(fd) & memfd.SEAL_FUTURE_WRITE
            if not is_sealed or 512 * os.fstat(fd).st_blocks < RING_BYTES:
                raise ConnectionError("the worker has not taken and sealed its ring's pages")
            peer.ring = ring
    finally:
        os.close(fd)


def accept_ring(connected: BlockingSocket, deadline: Deadline) -> None:
    """The worker's end."""
    # The wait comes first, since a fork waits for `_accept`.
    if not connected.poll(select.POLLIN, deadline.left_seconds):
        raise TimeoutError("timed out")
    no_fork.run(lambda: _accept(connected))


def _accept(connected: BlockingSocket) -> None:
    answer, fds, _, _ = socket.recv_fds(connected.raw, 1, 1)
    ring = None
    for fd in fds:
        # For want of memory, or of the seal, which came with Linux 5.1.
        with contextlib.suppress(OSError), open(fd, "rb", buffering=0):
            mapped = _map(fd, is_daemon=False)
            os.posix_fallocate(fd, 0, RING_BYTES)
            memfd.add_seals(fd, memfd.SEAL_FUTURE_WRITE)
            ring = mapped
    if not answer:
        raise ConnectionResetError(END_OF_FILE)
    if answer == AGREED:
        connected.send_now(DECLINED if ring is None else AGREED)
        connected.ring = ring


def _map(fd: int, *, is_daemon: bool) -> _sockets.Ring:
    memory = np.frombuffer(memoryview(_native.Mapping(fd, RING_BYTES)), np.uint8)
    return _sockets.Ring(memory, is_daemon)
