"""Recurrent state, which is kept as snapshots at positions, in a namespace of its own.

In the prefix tree, a snapshot stands where a short last chunk would: under the whole chunk before
it, for the tokens from there to its position. Those whole chunks are in no tier. They only show
where conversations part, and let the policy recognise one that returns.
"""

import dataclasses

from kvtier.core.namespace import Namespace
from kvtier.core.spec import ModelSpec, is_state

_MARK = b"kvt-snap"
_BARE_MARK = b"bare" + _MARK


def snapshot_key(chunk_key: bytes) -> bytes:
    """Of the snapshot at the end of that chunk. It is no chunk's parent, so it can leave alone."""
    return chunk_key[: -len(_MARK)] + _MARK


def is_snapshot_key(key: bytes) -> bool:
    return key.endswith(_MARK)


def bare_snapshot_key(chunk_key: bytes) -> bytes:
    """Of a bare prefix's snapshot in mid-chunk. A session's must leave with the session."""
    return chunk_key[: -len(_BARE_MARK)] + _BARE_MARK


def is_bare_snapshot_key(key: bytes) -> bool:
    return key.endswith(_BARE_MARK)


def weights_of(spec: ModelSpec) -> tuple[str, ...]:
    """What the specs of one model's attention and of its state have in common."""
    return spec.name, spec.revision, spec.adapter, spec.salt


def split_spec(spec: ModelSpec) -> tuple[ModelSpec, ModelSpec | None]:
    """The specs that the daemon is shown: one for attention if there is any, and one for state."""
    if not spec.state or is_state(spec):
        return spec, spec if spec.state else None
    # Each half's bytes depend on the other's layers, so all of the spec is in both keys.
    spec = dataclasses.replace(spec, salt=Namespace("", spec, 0).key.hex())
    state = dataclasses.replace(
        spec, layers=0, kv_heads=0, head_dim=0, groups=(), block_tokens=1, lossy=""
    )
    return dataclasses.replace(spec, state=()), state
