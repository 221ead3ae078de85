"""The socket by which a trusted local worker gets the daemon's key filter, and the worker's end.

On the memory socket the worker sends that socket's HELLO with this MAGIC. The daemon answers with
MAGIC and the filter's file descriptor. After that the worker sends a MISS, little-endian, for each
call that the filter has spared it, and gets no answer.

The filter counts only while the socket is open. The daemon closes it before it acknowledges
anything that changes which keys a worker means: a new epoch, or a change of the tokens.
"""

import enum
import os
import select
import socket
import struct
from functools import partial

from kvtier.memory.key_filter import KeyFilter
from kvtier.threads.interrupts import undoing
from kvtier.wire.address import UnixAddress, check_private
from kvtier.wire.deadline import Deadline
from kvtier.wire.forks import no_fork
from kvtier.wire.sockets.blocking import connect_unix
from kvtier.wire.transports.local_frames import HELLO, memory_socket

MAGIC = b"kvmiss01"
MISS = struct.Struct("<II")
"""The `Spared` call, and the number of tokens that it would have asked for."""


class Spared(enum.IntEnum):
    LOOKUP = 1
    RESTORE = 2
    PREFETCH = 3


class FilterSocket:
    def __init__(self, address: UnixAddress, token: str, deadline: Deadline) -> None:
        """Raises `OSError` if the daemon shows this worker no filter."""
        check_private(address)
        self.token = token
        self.opening = object()
        """Stands for this socket, and does not keep it open."""
        self._socket = connect_unix(memory_socket(address), deadline)
        self.filter = undoing(partial(self._greet, deadline), self._socket.close)

    def _greet(self, deadline: Deadline) -> KeyFilter:
        self._socket.send(HELLO.pack(MAGIC, self.token.encode()), deadline)
        if not self._socket.poll(select.POLLIN, deadline.left_seconds):
            raise TimeoutError("timed out")
        return no_fork.run(self._attach)

    def _attach(self) -> KeyFilter:
        data, fds, _, _ = socket.recv_fds(self._socket.raw, len(MAGIC), 1)
        try:
            if data != MAGIC or not fds:
                raise ConnectionRefusedError("the daemon shows this worker no filter")
            return KeyFilter.attach(fds[0])
        finally:
            for fd in fds:
                os.close(fd)

    @property
    def is_closed(self) -> bool:
        return self._socket.is_closed

    def report(self, spared: Spared, tokens: int) -> bool:
        """Call it after reading the filter. False says that what was read does not count."""
        return self._socket.try_send(MISS.pack(spared, tokens))

    def close(self) -> None:
        self._socket.close()

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self.close()
