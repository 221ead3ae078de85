"""Remembers what the daemon has of each history, so that a call sends only the new tokens."""

import threading
from collections import OrderedDict

from kvtier.core.prompt import TOKEN_BYTES, Prompt, common_tokens
from kvtier.wire.messages import encode_media
from kvtier.wire.v1 import cache_pb2 as pb

_CAPACITY_BYTES = 64 * 2**20
_OVERHEAD_BYTES = 512


class KnownPrompts:
    def __init__(self) -> None:
        self._known: OrderedDict[str, tuple[int, bytes]] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.RLock()

    def encode(self, session_id: str | None, prompt: Prompt) -> pb.Prompt:
        lineage, known = self._known.get(session_id or "", (0, b""))
        base = common_tokens(known, prompt.ids)
        return pb.Prompt(
            ids=prompt.ids[base * TOKEN_BYTES :],
            media=encode_media(prompt.media),
            base_lineage=lineage,
            base_tokens=base,
        )

    def learn(self, session_id: str, lineage: int, ids: bytes) -> None:
        """Under this lineage, the session's history starts with these ids."""
        with self._lock:
            self._discard(session_id)
            # Here and below, no call lies between the two changes, so no interrupt does.
            self._size_bytes += len(ids) + _OVERHEAD_BYTES
            self._known[session_id] = lineage, ids
            while self._size_bytes > _CAPACITY_BYTES:
                self._discard(next(iter(self._known)))

    def forget(self, session_id: str | None) -> None:
        with self._lock:
            self._discard(session_id or "")

    def _discard(self, session_id: str) -> None:
        if (known := self._known.get(session_id)) is not None:
            self._size_bytes -= len(known[1]) + _OVERHEAD_BYTES
            del self._known[session_id]
