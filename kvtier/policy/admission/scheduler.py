"""One model's holders and waiters, and the rule for who goes next."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from operator import attrgetter

from sortedcontainers import SortedKeyList

from kvtier.policy.admission.capacity import Capacity
from kvtier.policy.admission.claim import Claim, ClaimState, SlotRequest
from kvtier.policy.admission.rules import Rank, Rules
from kvtier.policy.admission.service import ServiceTimes

AGED_TURN = 8
"""Waiters past `ageing_seconds` get one grant in this many. More would let a flood of them
stand between a conversation and its next turn."""
# A token of output takes about as long as this many of prompt.
_PROMPT_TOKENS_PER_OUTPUT = 32
_TYPICAL_OUTPUT_TOKENS = 256
_ARRIVALS = 256
_SHORT_LINE = 0.25
"""Waiters for each holder. Such a line is gone within that share of a service time."""


def band(rank: Rank, is_returning: bool) -> int:
    """Within a class, conversations go before newcomers."""
    return 2 * rank + (not is_returning)


def _length_penalty(request: SlotRequest) -> float:
    """From 0 for the shortest work to 1 for the longest."""
    work = request.output_tokens or _TYPICAL_OUTPUT_TOKENS
    work += request.tokens // _PROMPT_TOKENS_PER_OUTPUT
    return work / (work + 2 * _TYPICAL_OUTPUT_TOKENS)


class SlotScheduler:
    def __init__(
        self, rules: Rules, on_grant: Callable[[Claim], None], on_growth: Callable[[Claim], None]
    ) -> None:
        self.rules = rules
        self.capacity = Capacity()
        self.service = ServiceTimes()
        self.grown_service = ServiceTimes()
        """Of the requests that have grown, which tells more of their length than they first did."""
        self.holders: dict[Claim, None] = {}
        self.held_tokens = self.long_tokens = 0
        self.growers: dict[Claim, None] = {}
        self.queue = SortedKeyList(key=attrgetter("order"))
        self.by_age: dict[Claim, None] = {}
        self.arrivals: deque[tuple[float, Claim]] = deque(maxlen=_ARRIVALS)
        self._on_grant = on_grant
        self._on_growth = on_growth
        self._serial = count()
        self.grants_since_aged = 0
        self._short_at = -math.inf

    @property
    def is_empty(self) -> bool:
        return not (self.holders or self.by_age)

    def is_long(self, claim: Claim) -> bool:
        return claim.tokens >= self.rules.long_tokens

    def lane_tokens(self, now: float) -> float:
        """What long contexts may hold together: all there is, unless short ones need room too."""
        is_shared = now - self._short_at < self.rules.window_seconds
        return self.capacity.tokens * (self.rules.long_share if is_shared else 1)

    @property
    def free_tokens(self) -> float:
        state_tokens = len(self.holders) * self.capacity.state_tokens
        return self.capacity.tokens - self.held_tokens - state_tokens

    def fits(self, tokens: int) -> bool:
        return (
            len(self.holders) < self.capacity.slots
            and tokens + self.capacity.state_tokens <= self.free_tokens
        )

    def could_take(self, tokens: int, now: float) -> bool:
        """Whether a request of this size would get in at once, and pass nobody."""
        tokens = self.capacity.rounded(tokens)
        is_lane_full = self.long_tokens and self.long_tokens + tokens > self.lane_tokens(now)
        return (
            self.fits(tokens)
            and tokens <= self.capacity.largest_tokens
            and not (tokens >= self.rules.long_tokens and is_lane_full)
            and not self.growers
            and self.next_up(now) is None
        )

    def join(self, claim: Claim, patience_seconds: float, now: float) -> None:
        its_band = band(claim.rank, claim.request.is_returning)
        claim.order = its_band, self._ranked_at(claim, its_band), next(self._serial)
        claim.state, claim.queued_at, claim.gives_up_at = (
            ClaimState.WAITING,
            now,
            now + patience_seconds,
        )
        self.queue.add(claim)
        self.by_age[claim] = None
        self.arrivals.append((now, claim))
        if not self.is_long(claim):
            self._short_at = now

    def _ranked_at(self, claim: Claim, its_band: int) -> float:
        """Short work goes first, but not in a line so short that all are about to start.

        Passing would gain next to nothing there, and make the wait that each was told untrue.
        """
        ahead = self.queue.bisect_key_left((its_band + 1,))
        if ahead + 1 > len(self.holders) * _SHORT_LINE:
            return claim.arrived_at + _length_penalty(claim.request) * self.rules.ageing_seconds
        last_band, last_at, _ = self.queue[ahead - 1].order if ahead else (None, 0.0, 0)
        return max(claim.arrived_at, last_at) if last_band == its_band else claim.arrived_at

    def grant(self, claim: Claim, now: float) -> None:
        claim.state, claim.granted_at = ClaimState.HELD, now
        claim.place, claim.wait_seconds = 0, 0.0
        self.holders[claim] = None
        self._count(claim, 1)

    def remove(self, claim: Claim, now: float) -> None:
        if claim.state is ClaimState.WAITING:
            self.queue.remove(claim)
            del self.by_age[claim]
        elif claim.state is ClaimState.HELD:
            del self.holders[claim]
            self._count(claim, -1)
            self.stop_growing(claim)
            claim.served_seconds += now - claim.granted_at
        claim.state, claim.asked_at = ClaimState.OVER, None

    def start_growing(self, claim: Claim, more_tokens: int) -> None:
        claim.more_tokens = more_tokens
        self.growers[claim] = None

    def stop_growing(self, claim: Claim) -> None:
        claim.more_tokens = 0
        self.growers.pop(claim, None)

    def schedule(self, now: float) -> None:
        """Grant what can be granted. Nobody passes one whose turn it is, or large ones starve."""
        for claim in sorted(self.growers, key=attrgetter("order")):
            if claim.more_tokens <= self.free_tokens:
                self._grow(claim)
        growing = min((claim.rank for claim in self.growers), default=len(Rank))
        while self.fits(0) and (first := self.next_up(now)) is not None:
            if first.rank >= growing or not self.fits(first.tokens):
                return
            first.is_aged = self._is_aged_turn(first, now)
            self.grants_since_aged = 0 if first.is_aged else self.grants_since_aged + 1
            self.remove(first, now)
            self.grant(first, now)
            self._on_grant(first)

    def next_up(self, now: float) -> Claim | None:
        oldest = next(self.eligible(self.by_age, now), None)
        if oldest is not None and self._is_aged_turn(oldest, now):
            return oldest
        return next(self.eligible(self.queue, now), oldest)

    def eligible(self, waiters: Iterable[Claim], now: float) -> Iterator[Claim]:
        """Without those that wait for the long lane, or for a larger worker."""
        lane_tokens, is_lane_full = self.lane_tokens(now), False
        for claim in waiters:
            if claim.tokens > self.capacity.largest_tokens:
                continue
            if self.is_long(claim) and self.long_tokens:
                is_lane_full = is_lane_full or self.long_tokens + claim.tokens > lane_tokens
                if is_lane_full:
                    continue
            yield claim

    def _is_aged_turn(self, claim: Claim, now: float) -> bool:
        is_aged = now - claim.queued_at >= self.rules.ageing_seconds
        return is_aged and self.grants_since_aged >= AGED_TURN - 1

    def _grow(self, claim: Claim) -> None:
        self._count(claim, -1)
        claim.tokens += claim.more_tokens
        claim.grown_tokens += claim.more_tokens
        self._count(claim, 1)
        self.stop_growing(claim)
        self._on_growth(claim)

    def _count(self, claim: Claim, sign: int) -> None:
        self.held_tokens += sign * claim.tokens
        self.long_tokens += sign * claim.tokens * self.is_long(claim)

    def change_rules(self, rules: Rules) -> None:
        self.rules = rules
        self.long_tokens = sum(claim.tokens for claim in self.holders if self.is_long(claim))
