"""Simulates time to first token on a machine with all of the tiers.

A request takes the worker that is free first, and a worker prefills one prompt at a time. A load
holds no worker. Disk and S3 serve reads in order, and writes in the time that is left. Decoding
is not simulated: a prompt is saved when its first token is out.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, groupby, takewhile

import numpy as np

from kvtier.core.errors import InvalidArgument
from kvtier.core.snapshots import split_spec
from kvtier.planning.inputs.trace import TraceRequest
from kvtier.planning.simulator.hardware import (
    SHARED_TIERS,
    TIERS,
    Hardware,
    default_write_budget,
)
from kvtier.planning.simulator.replay import NAMESPACE, Replay
from kvtier.planning.simulator.snapshots import STATE_NAMESPACE, SnapshotReplay, position_of
from kvtier.policy.budget import BURST_SECONDS, WriteBudget
from kvtier.policy.costs.model import Costs
from kvtier.policy.costs.profiles import Prefill
from kvtier.policy.costs.restore import plan_restore
from kvtier.policy.eviction.factory import expires_at, make_policy
from kvtier.policy.eviction.settings import PolicySettings
from kvtier.policy.index import Chunk, TierState, make_tier_states
from kvtier.policy.placement import PlacementIndex

# For each name: what is kept, and whether a restore follows the plan or loads all that it can.
STRATEGIES = {
    "learned": ("learned", True),
    "lru": ("lru", False),
    "lru-split": ("lru", True),
    "threshold": ("threshold", False),
    "recompute": ("", False),
}
_BUSY_SECONDS = 30.0
_MIN_BURST_SECONDS = 600.0

_Event = Callable[[float], None]
"""It is given the time."""


@dataclass(frozen=True)
class FourTierResult:
    policy: str
    input_tokens: int
    hit_tokens: int
    """Loaded, and not computed."""
    hit_ratio: float
    ttft_mean_seconds: float
    ttft_p50_seconds: float
    ttft_p99_seconds: float
    prefill_seconds: float
    hit_tokens_by_tier: dict[str, int]
    written_bytes: dict[str, int]


def simulate_four_tiers(
    requests: Sequence[TraceRequest],
    strategy: str,
    block_tokens: int,
    hardware: Hardware,
    settings: PolicySettings | None = None,
) -> FourTierResult:
    if strategy not in STRATEGIES:
        raise InvalidArgument(
            f"policy {strategy!r} is not one of {', '.join(STRATEGIES)}, which run on all tiers"
        )
    prompts = [request.input_tokens for request in requests]
    terms = hardware.model.prefill_terms(prompts, hardware.gpu, hardware.gpus_per_worker)
    kind = _MachineWithState if hardware.snapshot_bytes else _Machine
    machine = kind(strategy, block_tokens, hardware, Prefill(*terms, "derived"), settings)
    machine.limit_writes(hardware, requests)
    machine.run(requests)
    input_tokens = sum(prompts)
    p50, p99 = np.percentile(machine.ttfts, [50, 99]).tolist()
    return FourTierResult(
        strategy,
        input_tokens,
        machine.hits.total(),
        machine.hits.total() / max(input_tokens, 1),
        float(np.mean(machine.ttfts)),
        p50,
        p99,
        machine.prefill_seconds,
        dict(machine.hits),
        dict(machine.written_bytes),
    )


class _Machine:
    def __init__(
        self,
        strategy: str,
        block_tokens: int,
        hardware: Hardware,
        curve: Prefill,
        settings: PolicySettings | None,
    ) -> None:
        self.ttfts: list[float] = []
        self.hits: Counter[str] = Counter()
        self.written_bytes: Counter[str] = Counter()
        self.prefill_seconds = 0.0
        self._keeps, self._plans = STRATEGIES[strategy]
        self._curve = curve
        self._hardware = hardware
        # The policy is told of compute pressure. The clock goes by `_exact`, and by real queues.
        self._costs, self._exact = (Costs(hardware.gpu, hardware.links) for _ in range(2))
        attention, state = split_spec(hardware.spec)
        for costs in (self._costs, self._exact):
            if state:
                costs.bind(STATE_NAMESPACE, state, curve)
            costs.bind(NAMESPACE, attention, curve)
        self._links = hardware.links
        self._is_first_come = hardware.is_first_come
        sizes = hardware.capacity_bytes
        tier_states = make_tier_states([(name, sizes[name]) for name in TIERS if sizes.get(name)])
        self._tiers = {tier_state.name: tier_state for tier_state in tier_states}
        self._backing = [
            tier_state for tier_state in tier_states if tier_state.name in SHARED_TIERS
        ]
        self._policy = make_policy(self._keeps or "lru", tier_states, self._costs, settings)
        placement = PlacementIndex(tier_states, self._policy)
        self._replay = Replay(placement, block_tokens, block_tokens * hardware.token_bytes)
        self._workers_free_at = [-math.inf] * hardware.workers
        self._reads_done_at = dict.fromkeys(SHARED_TIERS, -math.inf)
        self._writes_done_at = dict.fromkeys(SHARED_TIERS, -math.inf)
        self._busy, self._busy_at = 0.0, -math.inf
        self._events: list[tuple[float, int, _Event]] = []
        self._serial = count()

    def limit_writes(self, hardware: Hardware, requests: Sequence[TraceRequest]) -> None:
        """A trace stands for load that goes on all day, so a day's burst must not pay for it."""
        disk, per_day = self._tiers.get("disk"), hardware.disk_write_bytes_per_day
        if disk is None or per_day == math.inf:
            return
        if per_day is None:
            per_day = default_write_budget(disk.capacity_bytes)
        times = [request.at for request in requests]
        seconds = min(max((max(times) - min(times)) / 12, _MIN_BURST_SECONDS), BURST_SECONDS)
        self._replay.placement.budgets[disk] = WriteBudget(per_day, seconds)

    def run(self, requests: Sequence[TraceRequest]) -> None:
        for number, request in enumerate(requests):
            self._at(request.at, partial(self._arrive, request, number.to_bytes(8, "little")))
        while self._events:
            now, _, event = heapq.heappop(self._events)
            event(now)

    def _at(self, when: float, event: _Event) -> None:
        heapq.heappush(self._events, (when, next(self._serial), event))

    def _arrive(self, request: TraceRequest, session: bytes, now: float) -> None:
        self._report(now)
        chain = self._replay.known(request)
        if not self._plans:
            chain = list(takewhile(lambda chunk: chunk.tiers, chain))
        self._replay.restore(request, chain, session)
        tiers = [
            tier_state.name if tier_state else None
            for tier_state in map(self._replay.placement.fastest, chain)
        ]
        first_token_at = None
        if self._plans and chain:
            first_token_at = self._plan(request, chain, tiers, now)
        loaded = [(chunk, tier) for chunk, tier in zip(chain, tiers, strict=True) if tier]
        ready_at = self._load(loaded, now)
        for chunk, tier in loaded:
            self.hits[tier] += chunk.info.tokens
        save = partial(self._save, request, session)
        seconds = self._curve.seconds(0, request.input_tokens) - sum(
            self._curve.seconds(chunk.info.start, chunk.info.start + chunk.info.tokens)
            for chunk, _ in loaded
        )
        if first_token_at is None:
            self._at(ready_at, partial(self._compute, request, save, seconds, ready_at))
        else:
            self._compute(request, save, seconds, max(first_token_at, ready_at), now)

    def _plan(
        self, request: TraceRequest, chain: list[Chunk], tiers: list[str | None], now: float
    ) -> float | None:
        """If a split is planned, strike from `tiers` what it computes, and tell when it ends."""
        if not any(tier in SHARED_TIERS for tier in tiers):
            return None
        infos, end = [chunk.info for chunk in chain], request.input_tokens
        plan = plan_restore(self._costs, NAMESPACE, infos, tiers, now, end=end)
        if plan.split_seconds >= plan.load_seconds:
            return None
        wait = max(self._workers_free_at[0] - now, 0.0)
        plan = plan_restore(self._exact, NAMESPACE, infos, tiers, now, end=end, wait_seconds=wait)
        slow = [
            at
            for at, tier in enumerate(tiers)
            if tier and tier not in plan.fast_tiers and infos[at].start < plan.meet
        ]
        for at in slow:
            tiers[at] = None
        return now + plan.split_seconds if slow else None

    def _load(self, loaded: list[tuple[Chunk, str]], now: float) -> float:
        """When the loads are done. Tiers are read one after another, as the plan assumes."""
        ready_at = now
        for name, size_bytes in self._load_bytes(loaded).items():
            link = self._links[name]
            seconds = size_bytes / link.bytes_per_second
            if name in SHARED_TIERS:
                self._reads_done_at[name] = max(self._reads_done_at[name], now) + seconds
                self._writes_done_at[name] = max(self._writes_done_at[name], now) + seconds
                seconds = self._reads_done_at[name] - now
            ready_at += link.latency_seconds + seconds
        slow = [chunk for chunk, tier in loaded if tier in SHARED_TIERS]
        # A snapshot and the last chunk before it have no ancestor in common.
        for chunk in slow[-2:]:
            self._replay.placement.pin(chunk)
        self._place(slow, self._tiers["host"], now)
        for chunk in slow[-2:]:
            self._replay.placement.unpin(chunk)
        return ready_at

    def _load_bytes(self, loaded: list[tuple[Chunk, str]]) -> dict[str, float]:
        """By tier. Of the layers with a window, only that is read."""
        hardware, share = self._hardware, 1.0
        if loaded and hardware.token_bytes:
            end = position_of(loaded[-1][0])
            read_bytes = float(hardware.model.kv_bytes(end, hardware.gpus_per_worker))
            share = read_bytes / (end * hardware.token_bytes)
        sizes: dict[str, float] = defaultdict(float)
        for chunk, tier in loaded:
            is_kv = chunk.info.namespace == NAMESPACE
            sizes[tier] += chunk.info.size_bytes * (share if is_kv else 1)
        return sizes

    def _compute(
        self, request: TraceRequest, save: _Event, seconds: float, not_before: float, now: float
    ) -> None:
        # An engine computes at least the last token, for its logits.
        seconds = max(seconds, self._curve.seconds(request.input_tokens, request.input_tokens + 1))
        begin = max(self._workers_free_at[0], now)
        done_at = max(begin + seconds, not_before)
        heapq.heapreplace(self._workers_free_at, done_at)
        self.prefill_seconds += seconds
        self._busy += seconds / (_BUSY_SECONDS * len(self._workers_free_at))
        self.ttfts.append(done_at - request.at)
        if self._keeps and request.blocks:
            self._at(done_at, save)

    def _save(self, request: TraceRequest, session: bytes, now: float) -> None:
        self._report(now)
        chain = self._replay.known(request)
        self._replay.save(request, chain, session, now)
        self._store(chain, now)

    def _store(self, chain: list[Chunk], now: float) -> None:
        placement, host = self._replay.placement, self._tiers["host"]
        placement.pin(chain[-1])
        self._place([chunk for chunk in chain if not chunk.tiers], host, now)
        for tier_state in self._backing:
            self._write_chain(chain, tier_state, now)
        if gpu := self._tiers.get("gpu"):
            self._place_on_gpu(chain, gpu, now)
        if (when := expires_at(self._policy, chain[-1])) is not None and when < math.inf:
            self._at(when, partial(self._expire, chain[-1]))
        placement.unpin(chain[-1])

    def _place_on_gpu(self, chain: list[Chunk], gpu: TierState, now: float) -> None:
        for is_due, stretch in groupby(chain, lambda it: it.tiers and not it.tiers & gpu.bit):
            if is_due:
                chunks = list(stretch)
                placed = self._replay.admit_all(chunks, gpu, now)
                self.written_bytes[gpu.name] += placed * chunks[0].info.size_bytes
                if placed < len(chunks):
                    break

    def _place(self, chunks: list[Chunk], tier_state: TierState, now: float) -> None:
        """Into host memory, head first, for as long as there is room."""
        for chunk in chunks:
            if not chunk.tiers & tier_state.bit:
                if not self._replay.admit(chunk, tier_state, now, self._write_before_evicting):
                    break
                self.written_bytes[tier_state.name] += chunk.info.size_bytes

    def _write_before_evicting(self, victim: Chunk, now: float) -> None:
        if victim.tiers < 2 * self._tiers["host"].bit:
            for tier_state in self._backing:
                # A tail is of no use without its head, which a budget has declined.
                budget = self._replay.placement.budgets.get(tier_state)
                if budget is None or not budget.is_short(now):
                    self._write(victim, tier_state, now)

    def _write_chain(self, chain: list[Chunk], tier_state: TierState, now: float) -> None:
        placement, host = self._replay.placement, self._tiers["host"]
        budget = placement.budgets.get(tier_state)
        due = (
            chunk for chunk in chain if chunk.tiers & host.bit and not chunk.tiers & tier_state.bit
        )
        for chunk in due:
            is_worthy = self._is_first_come or placement.earns_write(chunk, tier_state, now)
            if budget and not (is_worthy and budget.left_bytes(now) > 0):
                budget.offer_more(sum(rest.info.size_bytes for rest in due))
                break
            if not self._write(chunk, tier_state, now):
                break

    def _write(self, chunk: Chunk, tier_state: TierState, now: float) -> bool:
        """What waits to be written waits in host memory, which bounds it."""
        bytes_per_second = self._links[tier_state.name].bytes_per_second
        begin = max(self._writes_done_at[tier_state.name], now)
        if (begin - now) * bytes_per_second > self._tiers["host"].capacity_bytes:
            return False
        if not (
            self._policy.wants(chunk, tier_state, now)
            and self._replay.admit(chunk, tier_state, now)
        ):
            return False
        self._writes_done_at[tier_state.name] = begin + chunk.info.size_bytes / bytes_per_second
        self.written_bytes[tier_state.name] += chunk.info.size_bytes
        if budget := self._replay.placement.budgets.get(tier_state):
            budget.spend(chunk.info.size_bytes, now)
        return True

    def _expire(self, last: Chunk, now: float) -> None:
        chunk: Chunk | None = last
        while chunk is not None and (expires_at(self._policy, chunk) or 0.0) <= now:
            for tier_state in self._tiers.values():
                if chunk.tiers & tier_state.bit:
                    self._replay.placement.remove(chunk, tier_state, chunk.info.size_bytes)
            chunk = chunk.parent

    def _report(self, now: float) -> None:
        self._busy *= math.exp((self._busy_at - now) / _BUSY_SECONDS)
        self._busy_at = now
        self._costs.observe_load(NAMESPACE, "all", self._busy, now)
        for name in SHARED_TIERS:
            speed = self._links[name].bytes_per_second
            reads = max(self._reads_done_at[name] - now, 0.0)
            writes = max(self._writes_done_at[name] - now - reads, 0.0)
            for costs in (self._costs, self._exact):
                costs.observe_queue(name, int(reads * speed), int(writes * speed))


class _MachineWithState(_Machine):
    """A hit ends at a snapshot, and is loaded whole or not at all."""

    @cached_property
    def _snapshots(self) -> SnapshotReplay:
        return SnapshotReplay(self._replay, self._exact, self._hardware.snapshot_bytes)

    def _arrive(self, request: TraceRequest, session: bytes, now: float) -> None:
        self._report(now)
        chain, reach = [], request.input_tokens
        if self._hardware.token_bytes:
            self._replay.restore(request, known := self._replay.known(request), session)
            chain = list(takewhile(lambda chunk: chunk.tiers, known))
            reach = len(chain) * self._replay.block_tokens
        found, wanted = self._snapshots.restore(request, reach, session)
        hit = position_of(found)
        needed = [*takewhile(lambda chunk: chunk.info.start < hit, chain), found] if found else []
        tiers = map(self._replay.placement.fastest, needed)
        loaded = [(chunk, tier.name) for chunk, tier in zip(needed, tiers, strict=True) if tier]
        if self._plans and not self._pays(loaded, hit, now):
            loaded, hit = [], 0
        if loaded:
            self.hits[loaded[-1][1]] += hit
        ready_at, seconds = self._load(loaded, now), self._curve.seconds(hit, request.input_tokens)
        save = partial(self._save_with_state, request, session, wanted)
        self._at(ready_at, partial(self._compute, request, save, seconds, ready_at))

    def _pays(self, loaded: list[tuple[Chunk, str]], hit: int, now: float) -> bool:
        sizes = self._load_bytes(loaded).items()
        seconds = sum(self._costs.load_seconds(name, int(size_bytes)) for name, size_bytes in sizes)
        return seconds <= self._costs.prefill_seconds(STATE_NAMESPACE, 0, hit, now)

    def _save_with_state(
        self, request: TraceRequest, session: bytes, wanted: list[int], now: float
    ) -> None:
        if self._hardware.token_bytes:
            self._save(request, session, now)
        for snapshot in self._snapshots.save(request, wanted, session, now):
            self._store([snapshot], now)
