"""Checks the arguments of `admit`, and the capacity in a `report`."""

from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import MAX_TOKENS, check_count, check_name, check_tenant
from kvtier.core.spec import ModelSpec, block_bytes
from kvtier.core.stripes import stripe_count
from kvtier.wire.v1 import capacity_pb2 as pb


def check_admit(
    spec: ModelSpec,
    session_id: str,
    tokens: int,
    output_tokens: int,
    priority_class: str | None,
    images: bool,
    tenant: str | None,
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
        tenant="" if tenant is None else check_tenant(tenant),
        token_bytes=_token_bytes(spec),
    )


def check_offer(
    spec: ModelSpec, slots: int | None, kv_bytes: int | None
) -> pb.OfferCapacityRequest | None:
    if slots is None and kv_bytes is None:
        return None
    offer = pb.OfferCapacityRequest(
        model=spec.name, token_bytes=_token_bytes(spec), block_tokens=spec.block_tokens
    )
    if slots is not None:
        offer.slots = check_count("slots", slots, 0, 2**24)
    if kv_bytes is not None:
        blocks = check_count("kv_bytes", kv_bytes, 0, 2**53) // block_bytes(spec)
        if kv_bytes and not blocks:
            raise InvalidArgument(f"kv_bytes is {kv_bytes}, which holds no token; give it in bytes")
        offer.tokens = blocks * spec.block_tokens
    return offer


def _token_bytes(spec: ModelSpec) -> float:
    return block_bytes(spec) * spec.ranks / stripe_count(spec) / spec.block_tokens
