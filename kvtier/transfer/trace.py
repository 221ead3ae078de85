"""Records the saves that the daemon sees, as a trace for `kvtier-admin simulate`."""

import asyncio
import secrets
from collections.abc import Sequence
from pathlib import Path

from kvtier.core.errors import StartupError, Unavailable
from kvtier.policy.eviction.base import Use
from kvtier.policy.index import Chunk
from kvtier.policy.record import trace_line

_MAX_PENDING_BYTES = 32 * 2**20


class Trace:
    """It appends. Ids are scrambled anew at each start, so prefixes match only within one run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seed = secrets.randbits(64)
        self._pending = bytearray()
        self._turn = asyncio.Lock()
        try:
            self._append(b"")
        except OSError as error:
            raise StartupError(f"can't write {path}: {error.strerror}; change trace_file") from None

    def record(self, chain: Sequence[Chunk], use: Use) -> None:
        if len(self._pending) < _MAX_PENDING_BYTES:
            self._pending += trace_line(chain, use, use.chunk_tokens, self._seed).encode()

    async def write(self) -> None:
        async with self._turn:
            lines, self._pending = bytes(self._pending), bytearray()
            try:
                if lines:
                    await asyncio.to_thread(self._append, lines)
            except OSError as error:
                raise Unavailable(f"lines of the trace {self._path} are lost: {error}") from None

    def _append(self, lines: bytes) -> None:
        with self._path.open("ab", buffering=0) as file:
            size_bytes = file.tell()
            if file.write(lines) < len(lines):
                file.truncate(size_bytes)
                raise OSError("the disk is full")
