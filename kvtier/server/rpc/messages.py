"""Checks what a worker sent and turns it into the daemon's own types, and the other way round."""

import time
from collections.abc import Sequence
from functools import lru_cache

from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import (
    check_name,
    check_number,
)
from kvtier.core.namespace import Namespace
from kvtier.core.rope import Buffer
from kvtier.history.session import Hints, SentPrompt
from kvtier.memory.pages import Nodes
from kvtier.server.rpc.guard import Call
from kvtier.transfer.forecast import Split
from kvtier.transfer.leases import LeaseId, Lessee, Window
from kvtier.wire.messages import decode_media, decode_spec
from kvtier.wire.v1 import cache_pb2 as pb

ReadRequest = pb.RestoreRequest | pb.LookupRequest | pb.PrefetchRequest | pb.PlanRestoreRequest
_MAX_BINDING_BYTES = 64 * 1024
# Any more is taken for a difference of the clocks.
_MAX_WAY_SECONDS = 2.0

_MAX_STRIPES = 1024


@lru_cache(maxsize=256)
def _decode_binding(tenant: str, data: bytes) -> Namespace:
    if len(data) > _MAX_BINDING_BYTES:
        raise InvalidArgument(f"the spec has {len(data)} bytes; the limit is {_MAX_BINDING_BYTES}")
    binding = pb.Binding.FromString(data)
    if binding.spec.state and binding.spec.layers:
        raise InvalidArgument("the spec has both layers and state; bind one spec for each")
    return Namespace(tenant, decode_spec(binding.spec), binding.epoch)


def decode_namespace(binding: pb.Binding, call: Call) -> Namespace:
    return _decode_binding(call.tenant_for(binding.tenant), binding.SerializeToString())


def decode_session(request: ReadRequest | pb.SaveRequest) -> str | None:
    return check_name("session id", request.session) if request.HasField("session") else None


def decode_prompt(message: pb.Prompt, ids: Buffer = b"") -> SentPrompt:
    """`ids` are those that were taken out of the message, if any were."""
    media = decode_media(message.media) if message.media else ()
    return SentPrompt(
        message.ids or ids, media, message.base_lineage, message.base_tokens, message.base_media
    )


def decode_lease(message: pb.LeaseId) -> LeaseId:
    return LeaseId(message.connection, message.number)


def decode_worker(request: pb.SaveRequest | pb.RestoreRequest) -> Lessee:
    lease, gpu, nodes = decode_lease(request.lease), request.gpu, decode_nodes(request.numa_nodes)
    return Lessee(lease, gpu.uuid, gpu.has_pool, request.is_layerwise, nodes)


def decode_nodes(nodes: Sequence[int]) -> Nodes:
    if len(nodes) > _MAX_STRIPES:
        raise InvalidArgument(f"numa_nodes has {len(nodes)} nodes; the limit is {_MAX_STRIPES}")
    return tuple(nodes) if nodes else ()


def decode_hints(message: pb.Hints) -> Hints:
    hints = Hints(**{field.name: value for field, value in message.ListFields()})
    check_name("stop", hints.stop or "", may_be_empty=True)
    if hints.expected_return_seconds is not None:
        check_number("expected_return", hints.expected_return_seconds)
    for what, value in (("priority", hints.priority), ("kv_ttl", hints.kv_ttl_seconds)):
        if value is not None:
            check_number(what, value, may_be_zero=False)
    return hints


def decode_began_at(request: pb.SaveRequest) -> float | None:
    if not request.HasField("turn_seconds"):
        return None
    return decode_sent_at(request.sent_at) - check_number("turn_seconds", request.turn_seconds)


def decode_sent_at(sent_at: float) -> float:
    """When a call left its worker, on this machine's clock."""
    now = time.time()
    sent_at = check_number("sent_at", sent_at, high=1e12) or now
    return now - min(max(0.0, now - sent_at), _MAX_WAY_SECONDS)


def encode_window(window: Window, message: pb.Window) -> None:
    """Into its place in a response, since protobuf would copy each slot there."""
    message.last, message.number = window.last, window.number
    message.stored_tokens = window.stored_tokens
    for grant in window.grants:
        assert grant.pages is not None
        chunks, first, end = grant.piece
        _, _, _, start, tokens, _ = chunks[0].info
        if window.is_snapshot:
            start, tokens, first, end = 0, 1, 0, 1
        slots = grant.pages.encode_slots(start, tokens, first, end, grant.tier, grant.on_gpu)
        message.MergeFromString(slots)


def encode_split(split: Split) -> pb.Split:
    spans = [pb.Span(**span._asdict()) for span in split.spans]
    return pb.Split(spans=spans, patience_seconds=split.patience_seconds, a=split.a, b=split.b)
