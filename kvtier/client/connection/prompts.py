"""Remembers what the daemon has of each history, so that a call sends only what is new."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from kvtier.core.media import PackedMedia
from kvtier.core.prompt import TOKEN_BYTES, Prompt
from kvtier.wire.messages import encode_media
from kvtier.wire.v1 import cache_pb2 as pb

_CAPACITY_BYTES = 64 * 2**20
_OVERHEAD_BYTES = 512
# The caller's own objects for an item of media, which may be held.
_ITEM_BYTES = 200


class _Known(NamedTuple):
    lineage: int = 0
    prompt: Prompt = Prompt()
    size_bytes: int = 0


_UNKNOWN = _Known()


class KnownPrompts:
    def __init__(self) -> None:
        self._known: OrderedDict[str, _Known] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.RLock()

    def media_of(self, session_id: str | None) -> PackedMedia:
        return self._known.get(session_id or "", _UNKNOWN).prompt.media

    def encode(self, session_id: str | None, prompt: Prompt) -> pb.Prompt:
        lineage, known, _ = self._known.get(session_id or "", _UNKNOWN)
        base = known.tokens.common(prompt.tokens) // TOKEN_BYTES
        message = pb.Prompt(
            ids=prompt.cut(base, len(prompt)), base_lineage=lineage, base_tokens=base
        )
        if prompt.media:
            # A daemon that ignores base_media checks the lineage only where there are base_tokens.
            # It then refuses the call, since this lineage is another process's.
            message.base_media = known.media.common(prompt.media) if base else 0
            message.media.extend(encode_media(prompt.media.items_from(message.base_media)))
        return message

    def learn(
        self, session_id: str, answer: pb.SaveResponse | pb.GetHistoryResponse, prompt: Prompt
    ) -> None:
        """Under the answer's lineage, the session's history starts with this prompt."""
        if not answer.takes_base_media:
            prompt = Prompt(prompt.tokens)
        media_bytes = prompt.media.size_bytes + _ITEM_BYTES * len(prompt.media)
        size_bytes = prompt.tokens.size_bytes + media_bytes + _OVERHEAD_BYTES
        known = _Known(answer.lineage, prompt, size_bytes)
        with self._lock:
            self._discard(session_id)
            # Here and below, no call lies between the two changes, so no interrupt does.
            self._size_bytes += size_bytes
            self._known[session_id] = known
            while self._size_bytes > _CAPACITY_BYTES:
                self._discard(next(iter(self._known)))

    def forget(self, session_id: str | None) -> None:
        with self._lock:
            self._discard(session_id or "")

    def _discard(self, session_id: str) -> None:
        if (known := self._known.get(session_id)) is not None:
            self._size_bytes -= known.size_bytes
            del self._known[session_id]
