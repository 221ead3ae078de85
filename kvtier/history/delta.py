"""A history as its difference from its successor. Both ways are pure."""

from collections import deque
from itertools import islice

import xxhash

from kvtier.core.prompt import TOKEN_BYTES, Prompt, common_tokens
from kvtier.history.session import History
from kvtier.wire.messages import decode_media, encode_media
from kvtier.wire.v1.replaced_pb2 import ReplacedRecord

_PROBE_TOKENS = 16
_PROBES = 16
# The search holds the GIL, so the more there is to search, the fewer the probes.
_SEARCHED_BYTES = 8 * 2**20
_SMALL_METADATA_BYTES = 256

_Run = tuple[int, int, int]
"""Tokens that both have: the start in the old history, the start in the new, and the length."""


def encode(old: History, new: History) -> ReplacedRecord:
    """It can be decoded with `new`, or with any extension of it that has the same metadata."""
    media, kept_media = old.prompt.media, old.prompt.media.common(new.prompt.media)
    record = ReplacedRecord(
        version=old.version,
        tokenizer=old.tokenizer,
        tokens=len(old.prompt),
        kept_tokens=kept_tokens(old, new),
        kept_media=kept_media,
        media=encode_media(media.items_from(kept_media)),
        checksum=_checksum(old, of_packed_media=True),
        sums_packed_media=True,
    )
    if len(old.metadata) <= _SMALL_METADATA_BYTES or old.metadata != new.metadata:
        record.metadata = old.metadata
    runs = _shared_runs(old.prompt, new.prompt)
    ends = [*(at for at, _, _ in runs[1:]), len(old.prompt)]
    for (at, start, tokens), end in zip(runs, ends, strict=True):
        record.pieces.add(start=start, tokens=tokens, ids=old.prompt.cut(at + tokens, end))
    return record


def decode(record: ReplacedRecord, new: History) -> History:
    """With the wrong successor the result is wrong too, which `is_exact` tells."""
    ids = b"".join(
        new.prompt.cut(piece.start, piece.start + piece.tokens) + piece.ids
        for piece in record.pieces
    )
    media = (*islice(new.prompt.media, record.kept_media), *decode_media(record.media))
    metadata = record.metadata if record.HasField("metadata") else new.metadata
    return History(record.version, record.tokenizer, Prompt(ids, media), metadata)


def is_exact(record: ReplacedRecord, decoded: History) -> bool:
    return record.checksum == _checksum(decoded, of_packed_media=record.sums_packed_media)


def kept_tokens(old: History, new: History) -> int:
    return old.prompt.common(new.prompt) if old.tokenizer == new.tokenizer else 0


def _checksum(history: History, *, of_packed_media: bool) -> int:
    tokens, media = history.prompt.tokens, history.prompt.media
    as_text = (b"%d %d " % (start, end) + name for start, end, name in media)
    digest = xxhash.xxh3_64()
    for part in (*tokens.blocks, history.metadata, *(media.blocks if of_packed_media else as_text)):
        digest.update(part)
    return digest.intdigest()


def _cut(ids: bytes, start: int, end: int) -> bytes:
    return ids[start * TOKEN_BYTES : end * TOKEN_BYTES]


def _shared_runs(old: Prompt, new: Prompt) -> list[_Run]:
    """In order. The first is their common prefix."""
    prefix = old.tokens.common(new.tokens) // TOKEN_BYTES
    moved = _moved_runs(old.cut(prefix, len(old)), new.cut(prefix, len(new)))
    return [(0, 0, prefix), *((prefix + at, prefix + start, size) for at, start, size in moved)]


def _moved_runs(old: bytes, new: bytes) -> list[_Run]:
    """As when a client drops its oldest turns or a reply's reasoning, or tokenises it again."""
    runs = []
    gaps = deque([(0, len(old) // TOKEN_BYTES)])
    probes = min(_PROBES, _SEARCHED_BYTES // (len(new) + 1))
    while gaps and probes:
        first, end = gaps.popleft()
        if end - first < 4 * _PROBE_TOKENS:
            continue
        probes -= 1
        middle = (first + end) // 2
        start, is_askew = divmod(new.find(_cut(old, middle, middle + _PROBE_TOKENS)), TOKEN_BYTES)
        before = after = 0
        if start >= 0 and not is_askew:
            before = common_tokens(_cut(old, first, middle)[::-1], _cut(new, 0, start)[::-1])
            after = common_tokens(_cut(old, middle, end), new[start * TOKEN_BYTES :])
            runs.append((middle - before, start - before, before + after))
        gaps += [(first, middle - before), (middle + after, end)]
    return sorted(runs)
