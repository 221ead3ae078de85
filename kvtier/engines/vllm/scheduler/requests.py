"""What the scheduler's side keeps about a request, and what of the request goes into its keys."""

import time
from array import array
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvtier import InvalidArgument, PermissionDenied
from kvtier.client.connectors.outcomes import Contact
from kvtier.core.owners import UNSTORED_SALT, Owner, read_owner
from kvtier.engines.vllm.identity import digest
from kvtier.engines.vllm.log import warn_rarely
from kvtier.engines.vllm.messages import Media, TokenSequence
from kvtier.engines.vllm.scheduler.handoffs import Handoff
from kvtier.engines.vllm.scheduler.origins import UNKNOWN, KvOrigin


class Found(NamedTuple):
    tokens: int = 0
    """How many leading tokens to load."""
    snapshot_at: tuple[int, ...] = ()
    """As in `RestorePlan`."""
    contact: Contact = Contact.OUTAGE


@dataclass
class Lookup:
    origin: KvOrigin
    prompt_tokens: int
    """NIXL may cut a prompt after its lookup has begun."""
    give_up_at: float
    answer: Future[Found] | None = None
    """None until the call is made."""
    asked_at: float = 0.0
    sequence: TokenSequence | None = None


@dataclass(eq=False)
class RequestState:
    request: Any
    owner: Owner
    is_cached: bool
    """If not, it is followed only since vLLM may give its blocks to other requests."""
    complaint: str = ""
    """What its caller is told at the end."""
    arrived_at: float = field(default_factory=time.monotonic)
    lookup: Lookup | None = None
    local_tokens: int = 0
    """vLLM's own hit, when it last asked."""
    loaded_tokens: int = 0
    """Where its load ends, unless that has failed."""
    pauses: list[int] = field(default_factory=list)
    """Where a step of its prefill must end, for a snapshot of recurrent state."""
    preemptions: int = -1
    """The request's count of them when it got its blocks. After one more, those are gone."""
    has_computed: bool = False
    """Whether it has run on those blocks. Until then, a load may be filling them."""
    origin: KvOrigin = UNKNOWN
    """The engine's when it first ran on them."""
    is_mixed: bool = False
    """Whether some of their KV has another origin, so that none of what follows has a name."""
    saved_tokens: int = 0
    """Where its hit or its last save ended, in whole chunks."""
    is_prefiller: bool = False
    """Another engine will generate its reply."""
    has_handed_off: bool = False
    handed_tokens: int = 0
    """Where that engine's hit can end, once the saves so far are done."""
    awaited: Handoff | None = None
    """On that engine: what it waits for, until it first gets blocks."""
    is_own_load: bool = False
    """Whether it got its blocks for a load by this connector."""
    foreign_tokens: int = 0
    """Where a load by another connector has ended."""

    @property
    def session(self) -> str | None:
        return self.owner.session

    @property
    def queue_key(self) -> object:
        """Saves with the same key run one after the other."""
        return self if self.session is None else (self.owner.tenant, self.session)

    @property
    def has_blocks(self) -> bool:
        return bool(self.preemptions == self.request.num_preemptions)

    def sequence(self, origin: KvOrigin) -> TokenSequence:
        request = self.request
        media = _media(request, origin.adapter or None)
        tokens, (session, tenant, user) = array("q", request.all_token_ids[:]), self.owner
        # Some proxies give a client's session id to the decoder alone.
        if self.awaited is not None and not self.awaited.has_session:
            session = None
        return TokenSequence(session, tokens, media, origin.weights, tenant, user)


def read_request_owner(request: Any, secret: bytes | None) -> tuple[Owner | None, str]:
    """With what is wrong, for the caller. None for a request that must leave nothing in kvtier."""
    if (request.cache_salt or "").startswith(UNSTORED_SALT):
        return None, ""
    try:
        return read_owner(request.kv_transfer_params, request.cache_salt, secret), ""
    except InvalidArgument as error:
        return Owner(), f"{error}, so the request ran without a session"
    except PermissionDenied as error:
        warn_rarely("kvtier passes a request by: %s", error)
        return None, f"the request ran without kvtier: {error}"


def may_read_cache(request: Any) -> bool:
    """Not if it wants its prompt's log-probabilities, for example."""
    if hasattr(request, "skip_reading_external_kv"):
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache


def names_media_by_content(vllm_config: Any) -> bool:
    """With both of its own caches off, vLLM numbers images by a counter that restarts with it."""
    media = vllm_config.model_config.multimodal_config
    return bool(
        not media or media.mm_processor_cache_gb or vllm_config.cache_config.enable_prefix_caching
    )


def _media(request: Any, adapter: str | None) -> Media:
    """The adapter and the salt count as an input at the first token, and so enter every key.

    In the spec, each salt that a client makes up would cost the daemon a durable namespace.
    """
    inputs = [(0, 1, digest(adapter, request.cache_salt))] if adapter or request.cache_salt else []
    for feature in request.mm_features:
        start, length = feature.mm_position.offset, feature.mm_position.length
        if length:
            inputs.append((start, start + length, digest(feature.identifier)))
    media: Media = []
    for start, end, name in sorted(inputs):
        # Spans overlap where sound is woven into a video, and kvtier wants them apart.
        if media and start < media[-1][1]:
            before = media.pop()
            start, end, name = before[0], max(end, before[1]), digest(before, start, end, name)
        media.append((start, end, name))
    return media
