"""A history as its difference from its successor. Both ways are pure."""

from collections import deque
from itertools import takewhile

import xxhash

from kvtier.core.prompt import TOKEN_BYTES, Prompt, common_tokens
from kvtier.history.session import History
from kvtier.wire.messages import decode_media, encode_media
from kvtier.wire.v1.replaced_pb2 import ReplacedRecord

_PROBE_TOKENS = 16
_PROBES = 16
# The search runs on the daemon's loop, so the longer the successor, the fewer the probes.
_SEARCHED_BYTES = 8 * 2**20
_SMALL_METADATA_BYTES = 256


def encode(old: History, new: History) -> ReplacedRecord:
    """It can be decoded with `new`, or with any extension of it that has the same metadata."""
    ids, media = old.prompt.ids, old.prompt.media
    pairs = zip(media, new.prompt.media, strict=False)
    kept_media = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    record = ReplacedRecord(
        version=old.version,
        tokenizer=old.tokenizer,
        tokens=len(old.prompt),
        kept_tokens=kept_tokens(old, new),
        kept_media=kept_media,
        media=encode_media(media[kept_media:]),
        checksum=_checksum(old),
    )
    if len(old.metadata) <= _SMALL_METADATA_BYTES or old.metadata != new.metadata:
        record.metadata = old.metadata
    runs = _shared_runs(ids, new.prompt.ids)
    ends = [*(at for at, _, _ in runs[1:]), len(old.prompt)]
    for (at, start, tokens), end in zip(runs, ends, strict=True):
        record.pieces.add(start=start, tokens=tokens, ids=_cut(ids, at + tokens, end))
    return record


def decode(record: ReplacedRecord, new: History) -> History:
    """With the wrong successor the result is wrong too, which `is_exact` tells."""
    ids = b"".join(
        _cut(new.prompt.ids, piece.start, piece.start + piece.tokens) + piece.ids
        for piece in record.pieces
    )
    media = new.prompt.media[: record.kept_media] + decode_media(record.media)
    metadata = record.metadata if record.HasField("metadata") else new.metadata
    return History(record.version, record.tokenizer, Prompt(ids, media), metadata)


def is_exact(record: ReplacedRecord, decoded: History) -> bool:
    return record.checksum == _checksum(decoded)


def kept_tokens(old: History, new: History) -> int:
    return old.prompt.common(new.prompt) if old.tokenizer == new.tokenizer else 0


def _checksum(history: History) -> int:
    digest = xxhash.xxh3_64(history.prompt.ids)
    digest.update(history.metadata)
    for start, end, name in history.prompt.media:
        digest.update(b"%d %d " % (start, end) + name)
    return digest.intdigest()


def _cut(ids: bytes, start: int, end: int) -> bytes:
    return ids[start * TOKEN_BYTES : end * TOKEN_BYTES]


def _shared_runs(old: bytes, new: bytes) -> list[tuple[int, int, int]]:
    """Runs that both have, in order: the start in `old`, the start in `new`, and the length.

    The first is their common prefix. The others are what moved, as when a client drops its
    oldest turns or a reply's reasoning, or when a reply is tokenised again.
    """
    prefix = common_tokens(old, new)
    runs = [(0, 0, prefix)]
    gaps = deque([(prefix, len(old) // TOKEN_BYTES)])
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
