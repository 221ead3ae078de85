"""The restore of a model with recurrent state: one snapshot, and the attention KV up to it."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from kvtier.client.connection.history import read_prompt
from kvtier.client.connection.queries import ask_plan
from kvtier.client.outcomes.outcome import Contact
from kvtier.client.results import Restored
from kvtier.client.transfer.restore import RestoreCall
from kvtier.core.errors import Overloaded, Unavailable
from kvtier.core.prompt import Prompt
from kvtier.memory.views.view import View
from kvtier.wire.v1 import cache_pb2 as pb

log = logging.getLogger(__name__)


@dataclass
class HybridRestore(RestoreCall):
    """Where the model has no attention layers, `view` is the state too."""

    state: View = field(kw_only=True)

    def _run(self) -> Restored:
        binding, prompt, version = self.binding, self.prompt, 0
        if prompt is None:
            # Each part is a call of its own, and all must be of one version of the history.
            assert self.session_id is not None
            prompt, version = read_prompt(binding, self.session_id, self.deadline)
            self.tokens = len(prompt)
        try:
            plan = self._plan(prompt, self.limit)
            self.contact = Contact.ANSWERED
        except (Unavailable, Overloaded) as error:
            if self.prefill is None:
                raise
            log.info("rebuilding a prompt without kvtier: %s", error)
            plan = pb.PlanRestoreResponse(stored=self.start, prefix=self.start)
        self.offered = plan.prefix if self.prefill else plan.stored
        by_tier = self._load_to(prompt, self.offered)
        ready = hit = self.start + sum(by_tier.values())
        if self.prefill is not None:
            for end in (*plan.snapshot_at, min(len(prompt), self.limit)):
                if end > ready:
                    self._compute(ready, end)
                    ready = end
            if plan.recompute_seconds:  # The daemon has answered.
                binding.timings.send_later(binding.message(self.deadline))
        version, wanted = version or plan.version, tuple(plan.snapshot_at)
        return Restored(ready, hit - self.start, ready - hit, by_tier, version, wanted)

    def _plan(self, prompt: Prompt, limit: int) -> pb.PlanRestoreResponse:
        binding, session_id, deadline = self.binding, self.session_id, self.deadline
        return ask_plan(binding, session_id, prompt, deadline, self.start, limit, loads_next=True)

    def _load_to(self, prompt: Prompt, position: int) -> dict[str, int]:
        """Returns the hit's tokens by tier. If a part fails, it tries an earlier snapshot."""
        has_attention, attention = self.binding.spec.layers > 0, None
        try:
            if has_attention and position > self.start:
                attention = self._load_part(prompt, self.view, self.start, position)
            while position > self.start:
                if attention is not None and attention.ready < position:
                    position = self._plan(prompt, attention.ready).stored
                    continue
                # The daemon counts a hit's tokens, which the attention layers may have done.
                first = position - 1 if has_attention else self.start
                state = self._load_part(prompt, self.state, first, position, is_snapshot=True)
                if state.loaded:
                    return _leading((attention or state).by_tier, position - self.start)
                position = self._plan(prompt, position - 1).stored
        except (Unavailable, Overloaded) as error:
            log.info("a restore ends with a shorter hit: %s", error)
        return {}

    def _load_part(
        self, prompt: Prompt, view: View, start: int, end: int, *, is_snapshot: bool = False
    ) -> Restored:
        call = RestoreCall(
            self.binding, self.session_id, prompt, view, start, end, None, self.deadline
        )
        call.is_snapshot = is_snapshot
        return call.run()


def _leading(by_tier: dict[str, int], tokens: int) -> dict[str, int]:
    """The first `tokens` of them. Tiers are listed in the order in which the hit meets them."""
    kept: Counter[str] = Counter()
    for tier, count in by_tier.items():
        kept[tier] = min(count, tokens - kept.total())
    return dict(+kept)
