"""The worker's side of a restore: load what is stored, and compute the rest."""

import inspect
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from kvtier.client.connection.binding import Binding
from kvtier.client.connection.lease import ClientLease
from kvtier.client.connection.misses import Spared
from kvtier.client.outcomes.outcome import Contact
from kvtier.client.outcomes.restores import Question
from kvtier.client.results import Restored
from kvtier.client.transfer.loader import LoadedSpan, WindowLoader
from kvtier.client.transfer.split import SplitRestore
from kvtier.core.errors import InvalidArgument, Overloaded, Unavailable
from kvtier.core.prompt import Prompt
from kvtier.memory.views.view import View
from kvtier.threads.interrupts import finishing
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import cache_pb2 as pb

log = logging.getLogger(__name__)

Prefill = Callable[[int, int], object]

_MEMORY_TIERS = ("gpu", "host")


@dataclass
class RestoreCall:
    """A restore whose arguments have been checked. `prefill` is called on the thread of `run`."""

    binding: Binding
    session_id: str | None
    prompt: Prompt | None
    view: View
    start: int
    limit: int
    prefill: Prefill | None
    deadline: Deadline
    is_cancelled: bool = False
    """Set by another thread, so that a split stops waiting for its tiers."""
    is_snapshot: bool = False
    """`view` is for the state after `limit` tokens."""
    contact: Contact = Contact.OUTAGE
    tokens: int = 0
    """The length of a prompt that only the daemon has."""
    offered: int = 0
    """Where the KV ends that the daemon has handed over, whether or not it then arrived."""
    _lease: ClientLease | None = None

    def report(self, result: Restored | None) -> None:
        """Once for a caller's restore, whatever calls it took. None says that it has failed."""
        outcomes, prompt = self.binding.outcomes, self.prompt
        if result is not None:
            tokens = self.tokens if prompt is None else len(prompt)
            outcomes.restored(self.session_id, prompt, tokens, result, self.contact, self.offered)
        elif prompt is not None:
            outcomes.asked(Question(self.session_id, prompt, self.start, Contact.OUTAGE, False))

    def run(self) -> Restored:
        return finishing(self._run, self._release)

    def _run(self) -> Restored:
        binding, prompt = self.binding, self.prompt
        if binding.is_sure_miss(Spared.RESTORE, self.session_id, prompt, self.start, self.limit):
            assert prompt is not None
            self.contact = Contact.NEEDLESS
            ready = self._fill([], min(len(prompt), self.limit))
            binding.timings.send_later(binding.message(self.deadline))
            return self._result([], ready, 0)
        try:
            loader = self.binding.retrying(self.session_id, self._open)
        except (Unavailable, Overloaded) as error:
            if self.prompt is None or self.prefill is None:
                raise
            self._release()
            log.info("rebuilding a prompt without kvtier: %s", error)
            return self._result([], self._fill([], min(len(self.prompt), self.limit)), 0)
        response = loader.response
        self.binding.note(response.epoch_retired)
        self.contact, self.tokens = Contact.ANSWERED, response.tokens
        end = min(response.tokens, self.limit)
        is_in_memory = all(span.tier in _MEMORY_TIERS for span in response.split.spans)
        if is_in_memory or response.window.last:
            loaded = self._load(loader)
            ready = self._fill(loaded, end)
        else:
            split = SplitRestore(loader, response.split, self.binding.spec, self.start, end)
            loaded, ready = split.run(self._compute, lambda: self.is_cancelled), end
        self.binding.timings.send_later(self.binding.message(self.deadline))
        return self._result(loaded, ready, response.version)

    def _open(self) -> WindowLoader:
        link = self.binding.link
        self._release()
        lease = self._lease = link.lease(self.deadline)
        lease.open()
        bound = self.binding.state_message if self.is_snapshot else self.binding.message
        request = pb.RestoreRequest(
            binding=bound(self.deadline),
            session=self.session_id,
            start=self.start,
            limit=self.limit,
            lease=lease.id,
            can_prefill=self.prefill is not None,
            gpu=lease.gpu(self.view, self.deadline),
            numa_nodes=lease.numa_nodes(self.view),
        )
        if self.prompt is not None:
            request.prompt.CopyFrom(
                link.prompts.encode(self.binding.known_as(self.session_id), self.prompt)
            )
        # With `prefill`, only the answer says whether loading and computing take turns.
        into = self.view if self.prefill is None else None
        response = lease.read(request, pb.RestoreResponse, self.deadline, into)
        return WindowLoader(lease, self.view, response, self.deadline)

    def _release(self) -> None:
        if self._lease is not None:
            self._lease.close()

    def _load(self, loader: WindowLoader) -> list[LoadedSpan]:
        """All that the daemon has, on this thread."""
        loaded: list[LoadedSpan] = []
        try:
            for slots in loader.windows(lambda: 0):
                if slots and self.prefill is None:
                    self.offered = slots[-1].end
                loaded += loader.copy(slots)
        except (Unavailable, Overloaded) as error:
            log.info("a restore ends with a shorter hit: %s", error)
            self.offered = max([self.offered, *(span.end for span in loader.response.split.spans)])
        self._release()
        if self.is_snapshot:
            return [LoadedSpan(self.start, self.limit, span.tier) for span in loaded]
        return sorted(loaded)

    def _fill(self, loaded: list[LoadedSpan], end: int) -> int:
        """Compute the gaps, if the worker can. Returns how many leading tokens are ready."""
        ready = self.start
        for span in [*loaded, LoadedSpan(end, end, "")]:
            if span.first > ready:
                if self.prefill is None:
                    break
                self._compute(ready, span.first)
            ready = max(ready, span.end)
        return ready

    def _compute(self, start: int, end: int) -> float:
        """Returns the seconds that it took. On a GPU, `prefill` only queues the work."""
        assert self.prefill is not None
        for event in self.view.ready:
            event.synchronize()
        began_at = time.monotonic()
        result = self.prefill(start, end)
        if inspect.isawaitable(result) or inspect.isgenerator(result):
            if inspect.iscoroutine(result):
                result.close()
            raise InvalidArgument(
                "prefill returned before it had run; pass a plain function, or use AsyncClient"
            )
        for event in self.view.refreshed().ready:
            event.synchronize()
        seconds = time.monotonic() - began_at
        self.binding.timings.add(start, end, seconds)
        return seconds

    def _result(self, loaded: list[LoadedSpan], ready: int, version: int) -> Restored:
        by_tier: Counter[str] = Counter()
        for span in loaded:
            if span.end <= ready:
                by_tier[span.tier] += span.end - span.first
        count = by_tier.total()
        return Restored(ready, count, ready - self.start - count, dict(by_tier), version)
