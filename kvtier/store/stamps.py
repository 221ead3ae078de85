"""What saves have asked of a history that the bucket has yet to hear of.

The bytes can't tell: a save that equals this daemon's copy may undo another daemon's write.
"""

import math

from kvtier.store.session import Edit
from kvtier.wire.v1.records_pb2 import StampsRecord

_FIELDS = ("saved_at", "replaced_at", "metadata_at")
# The ranks of one model save the same turn together, and one commit serves them all.
_TOGETHER_SECONDS = 0.02


def stamps_of(edit: Edit, began_at: float) -> StampsRecord:
    return StampsRecord(
        saved_at=began_at,
        replaced_at=began_at if edit.replace or edit.if_version is not None else 0.0,
        metadata_at=0.0 if edit.metadata is None else began_at,
    )


def advance(stamps: StampsRecord, by: StampsRecord) -> None:
    """Each that is set in `by` moves forward, whatever the clocks say."""
    for field, at in by.ListFields():
        setattr(stamps, field.name, max(at, math.nextafter(getattr(stamps, field.name), math.inf)))


def covers(stamps: StampsRecord, other: StampsRecord) -> bool:
    """Whether `other` adds nothing that is worth a commit of its own."""
    return all(
        at - getattr(stamps, field.name) < _TOGETHER_SECONDS for field, at in other.ListFields()
    )


def since(stamps: StampsRecord, before: StampsRecord) -> StampsRecord:
    """Those that have moved."""
    moved = (name for name in _FIELDS if getattr(stamps, name) != getattr(before, name))
    return StampsRecord(**{name: getattr(stamps, name) for name in moved})


def earliest(stamps: StampsRecord) -> float:
    return min((at for _, at in stamps.ListFields()), default=0.0)
