"""Checks the arguments of `admit`, and the capacity in a `report`."""

from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import MAX_TOKENS, check_count, check_name, check_tenant
from kvtier.core.spec import ModelSpec, block_bytes, is_state, state_bytes
from kvtier.core.stripes import stripe_count
from kvtier.wire.v1 import capacity_pb2 as pb

_MAX_SLOTS = 2**24


def check_admit(
    spec: ModelSpec,
    session_id: str,
    tokens: int,
    output_tokens: int,
    priority_class: str | None,
    images: bool,
    tenant: str | None,
    returning: bool,
) -> pb.AdmitRequest:
    if hasattr(tokens, "__len__") and not hasattr(tokens, "__index__"):
        raise InvalidArgument("tokens must be how many there are: pass len(tokens)")
    return pb.AdmitRequest(
        session=check_name("session id", session_id),
        model=spec.name,
        tokens=check_count("tokens", tokens, 0, MAX_TOKENS),
        output_tokens=check_count("output_tokens", output_tokens, 0, MAX_TOKENS),
        priority_class=""
        if priority_class is None
        else check_name("priority_class", priority_class),
        has_images=bool(images),
        is_returning=bool(returning),
        tenant="" if tenant is None else check_tenant(tenant),
        token_bytes=_token_bytes(spec),
        state_bytes=_state_bytes(spec),
    )


def check_offer(
    spec: ModelSpec, slots: int | None, kv_bytes: int | None
) -> pb.OfferCapacityRequest | None:
    if slots is None and kv_bytes is None:
        return None
    offer = pb.OfferCapacityRequest(
        model=spec.name,
        token_bytes=_token_bytes(spec),
        block_tokens=spec.block_tokens,
        state_bytes=_state_bytes(spec),
    )
    if slots is not None:
        offer.slots = check_count("slots", slots, 0, _MAX_SLOTS)
    if kv_bytes is None:
        return offer
    kv_bytes = check_count("kv_bytes", kv_bytes, 0, 2**53)
    least_bytes = block_bytes(spec) + (0 if is_state(spec) else state_bytes(spec))
    if 0 < kv_bytes < least_bytes:
        raise InvalidArgument(
            f"kv_bytes is {kv_bytes}, which holds no token, since a request takes at least "
            f"{least_bytes}; give it in bytes"
        )
    blocks = kv_bytes // block_bytes(spec)
    if is_state(spec):
        offer.slots = min(blocks, _MAX_SLOTS if slots is None else offer.slots)
    else:
        offer.tokens = blocks * spec.block_tokens
    return offer


def _token_bytes(spec: ModelSpec) -> float:
    size_bytes = 0 if is_state(spec) else block_bytes(spec)
    return size_bytes * spec.ranks / stripe_count(spec) / spec.block_tokens


def _state_bytes(spec: ModelSpec) -> float:
    return state_bytes(spec) * spec.ranks / stripe_count(spec)
