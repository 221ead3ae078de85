"""Reports where each request's prompt came from, once, when vLLM first computes on it.

By then its load has ended, so one that failed is not taken for a hit, as it is in vLLM's `usage`.
What a request recomputes or loads again after a preemption is no part of its prompt's split.
"""

import dataclasses
import functools
import weakref
from collections import Counter
from typing import Any

import vllm

from kvtier import Client, ModelSpec
from kvtier.client.arguments import check_prompt
from kvtier.client.connectors.outcomes import Contact, KeyPart, Model, Outcome, report_outcome
from kvtier.core.prompt import Prompt
from kvtier.engines.vllm.identity import digest
from kvtier.engines.vllm.messages import TokenSequence, WorkerMetadata
from kvtier.engines.vllm.scheduler.origins import UNKNOWN, KvOrigin
from kvtier.engines.vllm.scheduler.requests import Lookup, RequestState, may_read_cache

_DIGEST_CHARACTERS = 12
_UNCACHED = "it asked not to be stored, or has embeddings, streamed input or media with no hash"


@dataclasses.dataclass
class _Account:
    """Of a request that has blocks, and has not run yet."""

    contact: Contact
    sequence: TokenSequence | None
    local_tokens: int
    load_end: int
    tiers: dict[str, int] | None = None
    """What the rank that loaded least has loaded, in the prompt's order."""


class RequestOutcomes:
    def __init__(
        self, vllm_config: Any, client: Client | None, spec: ModelSpec, *, loads_kv: bool
    ) -> None:
        """`spec` is that of the first chunks. Of several schedulers, only one has a `client`."""
        self._client = client
        self._loads_kv = loads_kv
        self._model = functools.lru_cache(4)(functools.partial(_model, vllm_config, spec))
        self._accounts: weakref.WeakKeyDictionary[RequestState, _Account]
        self._accounts = weakref.WeakKeyDictionary()
        self._reported: weakref.WeakSet[RequestState] = weakref.WeakSet()
        self._loading: weakref.WeakValueDictionary[str, _Account] = weakref.WeakValueDictionary()

    def allocated(self, tracked: RequestState, lookup: Lookup | None, could_gain: bool) -> None:
        if self._client is None or tracked in self._reported:
            return
        answer = lookup.answer if lookup else None
        is_answered = answer is not None and answer.done() and not answer.cancelled()
        contact = answer.result().contact if answer and is_answered else Contact.OUTAGE
        if contact is Contact.OUTAGE and (lookup is None or not could_gain):
            contact = Contact.NEEDLESS
        sequence = lookup.sequence if lookup else None
        account = _Account(contact, sequence, tracked.local_tokens, tracked.loaded_tokens)
        self._accounts[tracked] = account
        if account.load_end:
            self._loading[tracked.request.request_id] = account

    def loaded(self, worker_metadata: WorkerMetadata) -> None:
        for request_id, tiers in worker_metadata.load_tiers:
            account = self._loading.get(request_id)
            if account and (account.tiers is None or _total(tiers) < _total(account.tiers)):
                account.tiers = tiers

    def started(self, tracked: RequestState, start: int, origin: KvOrigin) -> None:
        """The request runs for the first time on its blocks, which have `start` tokens."""
        if self._client is None or (account := self._accounts.pop(tracked, None)) is None:
            return
        self._reported.add(tracked)
        request, tiers = tracked.request, Counter[str]()
        tokens = request.num_prompt_tokens
        start = min(start, tokens)
        for tier, count in (account.tiers or {}).items():
            tiers[tier] = min(count, max(start - account.local_tokens, 0) - tiers.total())
        others = 0
        if not account.load_end and (stats := request.prefill_stats) is not None:
            others = min(stats.num_external_cached_tokens, max(start - account.local_tokens, 0))
        note = self._why_uncached(tracked, origin)
        outcome = Outcome(
            self._model(origin.weights)._replace(tenant=tracked.owner.tenant),
            tracked.session,
            tokens,
            functools.partial(_prompt, tracked, account.sequence, origin, tokens),
            Contact.UNCACHED if note else account.contact,
            engine_tokens=start - tiers.total() - others,
            tiers=+tiers,
            connector_tokens=others,
            request_id=request.request_id,
            note=note,
            stored_tokens=min(account.load_end, tokens - 1),
            key_parts=_request_parts(request, origin),
        )
        report_outcome(self._client, outcome)

    def _why_uncached(self, tracked: RequestState, origin: KvOrigin) -> str:
        if not self._loads_kv:
            return "this engine only saves"
        if not tracked.is_cached:
            return tracked.complaint or _UNCACHED
        if not may_read_cache(tracked.request):
            return "it skips the cache, as one for its prompt's log-probabilities does"
        return "the weights or the adapter could not be named" if origin is UNKNOWN else ""


def _total(tiers: dict[str, int]) -> int:
    return sum(tiers.values())


def _prompt(
    tracked: RequestState, sequence: TokenSequence | None, origin: KvOrigin, tokens: int
) -> Prompt:
    """On the reporter's thread, by when the request may have more tokens."""
    sequence = sequence or tracked.sequence(origin)
    return check_prompt(sequence.tokens[:tokens], sequence.media)


def _short(*values: object) -> str:
    return digest(*values)[:_DIGEST_CHARACTERS]


def _request_parts(request: Any, origin: KvOrigin) -> list[KeyPart]:
    parts = [KeyPart("salt", _short(request.cache_salt), "media")] if request.cache_salt else []
    if origin.adapter:
        parts.append(KeyPart("adapter", origin.adapter[:_DIGEST_CHARACTERS], "media"))
    return parts


def _model(vllm_config: Any, spec: ModelSpec, weights: str) -> Model:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    parts = (
        KeyPart("weights", weights[:_DIGEST_CHARACTERS], "salt"),
        KeyPart("dtype", str(model.dtype).removeprefix("torch."), "revision"),
        KeyPart("KV cache dtype", str(vllm_config.cache_config.cache_dtype), "revision"),
        KeyPart("quantization", str(model.quantization or ""), "revision"),
        KeyPart("model config", _short(model.hf_config.to_dict()), "revision"),
        KeyPart("engine version", vllm.__version__, "layout"),
        KeyPart("pipeline stages", str(parallel.pipeline_parallel_size), "layout"),
        KeyPart("attention backend or hardware", _short(spec.layout), "layout"),
    )
    return Model(dataclasses.replace(spec, salt=weights), parts)
