"""The extension built from native/sockets. The caller vouches for every address.

With a `Layer`, bytes that a send did not count must be offered again, unchanged.
"""

import numpy as np
from numpy.typing import NDArray

class Layer:
    @property
    def has_buffered(self) -> bool: ...
    @property
    def send_events(self) -> int:
        """The poll events that a blocked send waits for."""

class Ring(Layer):
    def __init__(self, memory: NDArray[np.uint8], is_first: bool) -> None:
        """The two ends map the same memory, and differ in `is_first`."""

class TlsError(OSError): ...

class TlsContext:
    def __init__(
        self,
        is_server: bool,
        certificate: str,
        key: str,
        authorities: str,
        admits_anonymous: bool,
        rekey_bytes: int,
    ) -> None:
        """The strings are paths of PEM files, or empty. Without authorities, nothing is checked."""

class TlsSession(Layer):
    def __init__(self, context: TlsContext, host: str = "", host_is_ip: bool = False) -> None:
        """A client that has authorities needs the host that the certificate must name."""

    def handshake(self, fd: int, /) -> int:
        """Go on without blocking. Returns the poll events to wait for, or 0 once it is over."""

    @property
    def cipher(self) -> str: ...
    @property
    def certificate(self) -> bytes:
        """The other end's, as DER. Empty if it has shown none."""

    @property
    def certificate_names(self) -> list[str]: ...

def pump(
    fd: int,
    spans: NDArray[np.int64],
    receive: bool,
    wait_ms: int,
    turn_ms: int,
    layer: Layer | None = None,
) -> tuple[int, int]:
    """Move rows of (address, size), until the socket is idle for `wait_ms` or the turn is over.

    Returns how many rows are done, and how many bytes moved. A row that is done in part is
    shortened in place. An end of file raises `ConnectionResetError`.
    """

def send_now(fd: int, data: bytes | bytearray | memoryview, layer: Layer | None = None) -> int: ...
def receive_some(
    fd: int, limit_bytes: int, wait_ms: int, layer: Layer | None = None
) -> bytes | None:
    """None if nothing has come, which may be sooner than `wait_ms`. Empty at an end of file."""

def has_ended(fd: int, /) -> bool:
    """Whether it is closed, at either end."""
