"""Chooses the holders to ask to yield."""

from itertools import chain

from kvtier.policy.admission.claim import Claim, ClaimState
from kvtier.policy.admission.scheduler import SlotScheduler

# A holder that has not yielded by then is still asked, but no longer counted on.
_PATIENCE_SECONDS = 5.0


def should_yield(scheduler: SlotScheduler, after_seconds: float, now: float) -> set[Claim]:
    """As few as make room for the higher classes that have waited `after_seconds`, or must grow."""
    waiters = scheduler.eligible(scheduler.queue, now)
    due = [
        c
        for c in chain(scheduler.growers, waiters)
        if c.more_tokens or now - c.queued_at >= after_seconds
    ]
    best = min((claim.rank for claim in due), default=None)
    lower = [c for c in scheduler.holders if best is not None and c.rank > best and not c.is_aged]
    if not lower:
        return set()
    asked = {c for c in lower if c.asked_at is not None and now - c.asked_at > _PATIENCE_SECONDS}
    expected = scheduler.service.expected([claim.request for claim in lower]).tolist()
    ends = {c: c.granted_at + s - c.served_seconds for c, s in zip(lower, expected, strict=True)}
    # Last in this list, and so first to go: the lowest class, then who would stay longest.
    spare = sorted(
        (claim for claim in lower if claim not in asked),
        key=lambda claim: (claim.rank, claim.asked_at is not None, ends[claim]),
    )
    free_slots = scheduler.capacity.slots - len(scheduler.holders)
    free_tokens, state_tokens = scheduler.free_tokens, scheduler.capacity.state_tokens
    for claim in sorted(due, key=lambda claim: claim.rank):
        is_growing = claim.state is ClaimState.HELD
        slots = free_slots - (not is_growing)
        tokens = free_tokens - (claim.more_tokens if is_growing else claim.tokens + state_tokens)
        chosen = []
        while (tokens < 0 or (slots < 0 and not is_growing)) and spare:
            if spare[-1].rank <= claim.rank:
                break
            chosen.append(spare.pop())
            slots, tokens = slots + 1, tokens + chosen[-1].tokens + state_tokens
        if tokens < 0 or (slots < 0 and not is_growing):
            break
        asked.update(chosen)
        free_slots, free_tokens = slots, tokens
    return asked
