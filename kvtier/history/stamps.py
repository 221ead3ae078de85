"""What saves have asked of a history that the bucket has yet to hear of.

The bytes can't tell: a save that equals this daemon's copy may undo another daemon's write.
"""

import math

from kvtier.core.prompt import TOKEN_BYTES, Prompt
from kvtier.history.session import Edit, History
from kvtier.wire.v1.records_pb2 import StampsRecord

_TIMES = ("saved_at", "replaced_at", "metadata_at", "whole_at")
# The ranks of one model save the same turn together, and one commit serves them all.
_TOGETHER_SECONDS = 0.02


def stamps_of(edit: Edit, new: History, began_at: float) -> StampsRecord:
    if edit.keeps_history:
        return StampsRecord()
    is_whole = len(edit.prompt) == len(new.prompt)
    return StampsRecord(
        saved_at=began_at,
        replaced_at=began_at if edit.replace or edit.if_version is not None else 0.0,
        metadata_at=0.0 if edit.metadata is None else began_at,
        whole_at=began_at if is_whole else 0.0,
        prefix_tokens=0 if is_whole else len(edit.prompt),
    )


def advance(stamps: StampsRecord, by: StampsRecord) -> None:
    """Each time that is set in `by` moves forward, whatever the clocks say."""
    for name, at in _times(by).items():
        setattr(stamps, name, max(at, math.nextafter(getattr(stamps, name), math.inf)))
    stamps.prefix_tokens = max(stamps.prefix_tokens, by.prefix_tokens)


def covers(stamps: StampsRecord, other: StampsRecord) -> bool:
    """Whether `other` adds nothing that is worth a commit of its own."""
    return other.prefix_tokens <= stamps.prefix_tokens and all(
        at - getattr(stamps, name) < _TOGETHER_SECONDS for name, at in _times(other).items()
    )


def since(stamps: StampsRecord, before: StampsRecord) -> StampsRecord:
    """The times that have moved."""
    moved = StampsRecord(prefix_tokens=stamps.prefix_tokens)
    for name, at in _times(stamps).items():
        if at != getattr(before, name):
            setattr(moved, name, at)
    return moved


def earliest(stamps: StampsRecord) -> float:
    return min(_times(stamps).values(), default=0.0)


def sent_after(history: History, stamps: StampsRecord, deleted_at: float) -> History:
    """As much of a stale copy as saves have sent again since its delete."""
    if not stamps.saved_at:
        return history
    ids, media = history.prompt.ids, list(history.prompt.media)
    if stamps.whole_at <= deleted_at:
        ids = ids[: stamps.prefix_tokens * TOKEN_BYTES]
        media = [item for item in media if item.end <= stamps.prefix_tokens]
    metadata = history.metadata if stamps.metadata_at > deleted_at else b""
    return history._replace(prompt=Prompt(ids, media), metadata=metadata)


def _times(stamps: StampsRecord) -> dict[str, float]:
    return {name: at for name in _TIMES if (at := getattr(stamps, name))}
