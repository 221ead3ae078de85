"""Reports where each request's prompt came from, by SGLang's own account at its first prefill.

SGLang tells a storage backend of no request. So this wraps the scheduler's choice of a prefill
batch, and the two steps of a prefetch, which say whose pages the backend is being asked for.
"""

import dataclasses
import hashlib
import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kvtier import Client, ModelSpec
from kvtier.client.arguments import check_prompt
from kvtier.client.connectors.outcomes import Contact, KeyPart, Model, Outcome, report_outcome
from kvtier.core.prompt import Prompt
from kvtier.engines.sglang.scheduler import Scheduler

_REMEMBERED_PREFETCHES = 4096
_DIGEST_CHARACTERS = 12


@dataclasses.dataclass
class Prefetch:
    """What the backend was asked for one request, and what it did."""

    asked_tokens: int = 0
    found_tokens: int = 0
    missing_pages: list[bytes] = dataclasses.field(default_factory=list)
    tiers: Counter[str] = dataclasses.field(default_factory=Counter)
    is_answered: bool = False
    """If not, the backend has said that it has nothing, without the daemon's word."""
    has_failed: bool = False
    """A load has."""


class RequestOutcomes:
    """One to a scheduler. It reports while a backend is attached."""

    @classmethod
    def of(cls, scheduler: Scheduler) -> "RequestOutcomes":
        if not hasattr(scheduler, "_kvtier_outcomes"):
            scheduler._kvtier_outcomes = cls(scheduler)
        outcomes: RequestOutcomes = scheduler._kvtier_outcomes
        return outcomes

    def __init__(self, scheduler: Scheduler) -> None:
        self.backend: tuple[Client, Callable[[], ModelSpec]] | None = None
        """Its client, and what gives the spec of its pages under the present weights."""
        self._scheduler = scheduler
        self._controller: Any = None
        self._prefetches: OrderedDict[str, Prefetch] = OrderedDict()
        self._local = threading.local()
        choose = scheduler.get_new_batch_prefill
        scheduler.get_new_batch_prefill = partial(self._choose, choose)

    @property
    def prefetch(self) -> Prefetch:
        """The one that this thread works on, or else one that nobody reads."""
        return getattr(self._local, "prefetch", None) or Prefetch()

    def _choose(self, choose: Callable[..., Any], *arguments: object) -> Any:
        backend, controller = self.backend, self._scheduler.tree_cache.cache_controller
        if backend is None or controller is None:
            return choose(*arguments)
        # It is made after the backend. An idle scheduler comes here too, before any request.
        if controller is not self._controller:
            self._controller = controller
            controller._storage_hit_query = partial(self._query, controller._storage_hit_query)
            controller._page_transfer = partial(self._transfer, controller._page_transfer)
        plan = choose(*arguments)
        if plan.batch_to_run is not None:
            for request in plan.batch_to_run.reqs:
                # A later chunk, a retry after a retraction, or a request in its decode.
                if not hasattr(request, "_kvtier_is_reported"):
                    request._kvtier_is_reported = True
                    self._report(request, *backend)
        return plan

    def _query(self, query: Callable[[Any], Any], operation: Any) -> Any:
        prefetch = self._prefetches.setdefault(operation.request_id, Prefetch())
        if len(self._prefetches) > _REMEMBERED_PREFETCHES:
            self._prefetches.popitem(last=False)
        answer = self._during(prefetch, query, operation)
        prefetch.asked_tokens, prefetch.found_tokens = len(operation.token_ids), answer[1]
        return answer

    def _transfer(self, transfer: Callable[[Any], Any], operation: Any) -> Any:
        return self._during(self._prefetches.get(operation.request_id), transfer, operation)

    def _during(self, prefetch: Prefetch | None, step: Callable[[Any], Any], operation: Any) -> Any:
        self._local.prefetch = prefetch
        try:
            return step(operation)
        finally:
            self._local.prefetch = None

    def _report(self, request: Any, client: Client, spec_now: Callable[[], ModelSpec]) -> None:
        prefetch, spec = self._prefetches.pop(request.rid, None), spec_now()
        tokens, parts = len(request.origin_input_ids), _request_parts(request)
        own = min(request.cached_tokens_device + request.cached_tokens_host, tokens)
        outcome = Outcome(
            Model(spec, _engine_parts(spec)),
            None,
            tokens,
            partial(_prompt, request.origin_input_ids, parts),
            Contact.NEEDLESS,
            engine_tokens=own,
            request_id=request.rid,
            key_parts=parts,
        )
        loaded = min(request.cached_tokens_storage, tokens - own)
        outcome.tiers = _tiers(prefetch.tiers.copy() if prefetch else Counter(), loaded)
        if prefetch is not None:
            is_outage = not prefetch.is_answered and not prefetch.found_tokens
            outcome.contact = Contact.OUTAGE if is_outage else Contact.NEEDLESS
            # SGLang asks about whole pages, up to the last one before the last token.
            end = tokens - 1 - (tokens - 1) % spec.chunk_tokens
            outcome.stored_tokens = max(end - prefetch.asked_tokens + prefetch.found_tokens, 0)
            outcome.is_declined = not prefetch.has_failed
            outcome.missing_pages = prefetch.missing_pages
        report_outcome(client, outcome)


def _tiers(loaded: Counter[str], tokens: int) -> Counter[str]:
    """The first `tokens` of what was loaded. Those of a pool that has no pages count as host."""
    kept: Counter[str] = Counter()
    for tier, count in loaded.items():
        kept[tier] = min(count, tokens - kept.total())
    kept[next(iter(loaded), "host")] += tokens - kept.total()
    return +kept


def _short(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_CHARACTERS]


def _request_parts(request: Any) -> list[KeyPart]:
    named = ("salt", request.cache_salt), ("adapter or extra key", request.extra_key)
    return [KeyPart(name, _short(value), "media") for name, value in named if value]


def _engine_parts(spec: ModelSpec) -> tuple[KeyPart, ...]:
    version = getattr(sys.modules.get("sglang"), "__version__", "")
    return (
        KeyPart("weights or settings", spec.revision[:_DIGEST_CHARACTERS], "revision"),
        KeyPart("engine version", version, "layout"),
        KeyPart("HiCache layout", spec.layout.rpartition("/")[0], "layout"),
    )


def _prompt(ids: Sequence[int], parts: list[KeyPart]) -> Prompt:
    """What SGLang hashes into the first page's key stands at the first token."""
    return check_prompt(ids, [(0, 1, _short(repr(parts)))] if parts else None)
