"""What came of one request. protos/kvtier/v1/requests.proto describes the fields."""

import enum
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvtier.core.limits import MAX_KEY_PART_CHARACTERS, MAX_OUTCOME_PAGES, MAX_REMEMBERED_TOKENS
from kvtier.core.prompt import Prompt
from kvtier.core.spec import ModelSpec
from kvtier.core.text import printable
from kvtier.wire.messages import encode_media
from kvtier.wire.v1 import requests_pb2 as pb

_MAX_MEDIA = 256
# A prompt is sent only if that is cheap beside its prefill.
_SENT_PER_COMPUTED_TOKEN = 16


class Contact(enum.Enum):
    """What a request had to do with the daemon."""

    NEEDLESS = pb.Outcome.CONTACT_UNSPECIFIED
    ANSWERED = pb.Outcome.CONTACT_ANSWERED
    OUTAGE = pb.Outcome.CONTACT_OUTAGE
    UNCACHED = pb.Outcome.CONTACT_UNCACHED


class KeyPart(NamedTuple):
    name: str
    value: str
    field: str


class Model(NamedTuple):
    """What the outcomes of one engine and tenant have in common."""

    spec: ModelSpec
    key_parts: tuple[KeyPart, ...] = ()
    tenant: str = ""


@dataclass(slots=True)
class Outcome:
    model: Model
    session: str | None
    prompt_tokens: int
    prompt: Callable[[], Prompt | None]
    """It is called on another thread, and only if the prompt is needed."""
    contact: Contact
    engine_tokens: int = 0
    tiers: Mapping[str, int] = field(default_factory=dict)
    connector_tokens: int = 0
    request_id: str = ""
    note: str = ""
    stored_tokens: int = 0
    is_declined: bool = False
    key_parts: Sequence[KeyPart] = ()
    missing_pages: Sequence[bytes] = ()
    at: float = field(default_factory=time.monotonic)


def _text(value: str) -> str:
    """A request's id comes from an HTTP header, and need not even be Unicode."""
    return printable(value[:MAX_KEY_PART_CHARACTERS])[:MAX_KEY_PART_CHARACTERS]


def encode_key_parts(parts: Sequence[KeyPart]) -> list[pb.KeyPart]:
    return [pb.KeyPart(name=one.name, value=_text(one.value), field=one.field) for one in parts]


def encode_outcome(outcome: Outcome) -> pb.Outcome:
    """All but its age."""
    message = pb.Outcome(
        request_id=_text(outcome.request_id),
        session=outcome.session,
        prompt_tokens=outcome.prompt_tokens,
        engine_tokens=outcome.engine_tokens,
        connector_tokens=outcome.connector_tokens,
        tiers=[pb.TierTokens(tier=tier, tokens=count) for tier, count in outcome.tiers.items()],
        contact=outcome.contact.value,
        note=_text(outcome.note),
        stored_tokens=outcome.stored_tokens,
        is_declined=outcome.is_declined,
        key_parts=encode_key_parts(outcome.key_parts),
        missing_pages=outcome.missing_pages[:MAX_OUTCOME_PAGES],
    )
    if outcome.contact is Contact.ANSWERED:
        if outcome.session is None and (prompt := outcome.prompt()) is not None:
            message.mark = prompt.mark()
    elif outcome.contact is not Contact.UNCACHED and _is_worth_sending(outcome):
        _attach(message, outcome.prompt())
    return message


def _is_worth_sending(outcome: Outcome) -> bool:
    moved = outcome.prompt_tokens - outcome.engine_tokens
    return outcome.prompt_tokens <= _SENT_PER_COMPUTED_TOKEN * moved


def _attach(message: pb.Outcome, prompt: Prompt | None) -> None:
    if prompt is not None:
        head = prompt.head(MAX_REMEMBERED_TOKENS, _MAX_MEDIA)
        message.prompt.ids = head.ids
        message.prompt.media.extend(encode_media(head.media))
