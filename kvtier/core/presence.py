"""Which chunks and sessions a daemon holds, for a worker to rule a hit out without a call."""

from hashlib import sha256
from typing import Protocol


class Presence(Protocol):
    """A key is added before anything can find it, and removed at most as often as it was added."""

    def add(self, keys: list[bytes]) -> None: ...

    def remove(self, keys: list[bytes]) -> None: ...


def presence_key(tenant: str, session_id: str) -> bytes:
    """A session's. A chunk goes by its own key."""
    return sha256(f"{tenant}\0{session_id}".encode()).digest()
