"""Conversations that arrive at 0.7 times capacity, then at a multiple of it, then at 0.7 again.

Time is in mean service times, so that one workload runs at any speed.
"""

import random
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

CALM_LOAD = 0.7
MODEL, FALLBACK = "stand-in/large", "stand-in/small"
WORKERS, WORKER_SLOTS, FALLBACK_SLOTS = 4, 8, 4
# A little more than the mean request for each slot, so that either limit binds at times.
WORKER_TOKENS = WORKER_SLOTS * 2600
RETRY_POLICY = 6.0
"""A caller's time-out."""
_THINKING = 3.0
_PREFILL_TOKENS_PER_OUTPUT = 32
_MEAN_WORK = 380.0
_LONG_TOKENS = 8000


class Turn(NamedTuple):
    tokens: int
    expected_output: int
    output: int
    thinking: float
    """Before it."""


class Conversation(NamedTuple):
    id: str
    at: float
    is_paid: bool
    turns: list[Turn]


def service_time(tokens: int, output: float) -> float:
    return (tokens / _PREFILL_TOKENS_PER_OUTPUT + output) / _MEAN_WORK


@dataclass(frozen=True)
class Workload:
    load: float = 3.0
    phases: tuple[float, float, float] = (70.0, 80.0, 50.0)
    noise: float = 0.0
    """The spread of a reply's true length around the expected one, as a log-normal's sigma."""
    seed: int = 0

    def phase_of(self, at: float) -> int:
        return (at >= self.phases[0]) + (at >= self.phases[0] + self.phases[1])

    def conversations(self) -> Iterator[Conversation]:
        dice, at, number = random.Random(self.seed), 0.0, 0
        full_rate = self._conversations_at_capacity()
        while True:
            at += dice.expovariate(full_rate * (self.load if self.phase_of(at) == 1 else CALM_LOAD))
            if at >= sum(self.phases):
                return
            number += 1
            yield Conversation(f"chat-{number}", at, dice.random() < 0.5, self._turns(dice))

    def _turns(self, dice: random.Random) -> list[Turn]:
        is_long = dice.random() < 0.02
        tokens = _LONG_TOKENS if is_long else min(int(dice.lognormvariate(7, 0.6)), 5000)
        turns = []
        for at in range(dice.randint(1, 7)):
            expected = min(max(int(dice.lognormvariate(5.6, 0.5)), 16), 1024)
            output = max(1, round(expected * dice.lognormvariate(0, self.noise)))
            thinking = dice.expovariate(1 / _THINKING) if at else 0.0
            turns.append(Turn(tokens, expected, output, thinking))
            tokens += output + dice.randint(10, 100)
        return turns

    def _conversations_at_capacity(self) -> float:
        dice = random.Random(-1)
        samples = [self._turns(dice) for _ in range(4000)]
        times = [[(service_time(t.tokens, t.output), t) for t in turns] for turns in samples]
        slots = statistics.fmean(sum(time for time, _ in row) for row in times)
        tokens = statistics.fmean(
            sum(time * (turn.tokens + turn.expected_output) for time, turn in row) for row in times
        )
        return WORKERS * min(WORKER_SLOTS / slots, WORKER_TOKENS / tokens)


def settings(service_seconds: float) -> dict[str, Any]:
    """Every step of the ladder, at its default levels. Times are the defaults for a 5 s service."""
    scale = service_seconds / 5
    return {
        "plans": {"paid": {}, "free": {"class": "free", "concurrency": 4}},
        "default_plan": "free",
        "tenants": {"customers": {"plan": "paid"}},
        "ladder_window": 30 * scale,
        "queue_ageing": 30 * scale,
        "yield_after": 5 * scale,
        "long_context_tokens": _LONG_TOKENS,
        "ladder": {
            "cut_free": True,
            "shorten_retention": True,
            "preempt_sooner": {"after": 0.5 * scale},
            "cap_output": {"tokens": 256, "classes": ["free"]},
            "cap_context": {"tokens": 4096, "classes": ["free"]},
            "features_off": {"features": ["tools"]},
            "fallback": {
                "models": [{"name": FALLBACK, "classes": ["free"], "max_context_tokens": 4096}]
            },
        },
    }


def tenant_of(conversation: Conversation) -> str:
    return "customers" if conversation.is_paid else f"guest-{conversation.id}"
