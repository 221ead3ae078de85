"""The load on a model: what callers would use if all were let in, over what the workers have.

It counts what was refused, capped or routed away at its full size. A step of the ladder therefore
does not hide the load that turned it on, and so does not turn itself off.

Arrivals are weighed by learned service times, which a few slow requests can make far too long. So
only what went unserved rests on those alone. The rest is at most the callers that are really there.
"""

import math
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from kvtier.policy.admission.claim import SlotRequest
from kvtier.policy.admission.service import Floats, ServiceTimes, terms

_SESSIONS_REMEMBERED = 200
_MAX_TURNS = 20.0
_MAX_TURNED_AWAY = 2**16


class Resources(NamedTuple):
    slots: float = 0.0
    tokens: float = 0.0


def _work(request: SlotRequest) -> Floats:
    return np.outer((1.0, request.tokens + request.output_tokens), terms(request))


class DemandEstimator:
    def __init__(self, service: ServiceTimes) -> None:
        self._service = service
        self._rates = np.zeros((2, 2, len(service.weights)))
        """The terms that arrive each second, and those unserved: plain, and times their tokens."""
        self._arrived = np.zeros_like(self._rates)
        self._held = np.zeros(2)
        self._backlog = np.zeros(2)
        self._present = np.zeros(2)
        self._at: float | None = None
        self._sessions = self._turns = 1.0
        self._rejected: OrderedDict[int, float] = OrderedDict()

    @property
    def turns(self) -> float:
        """How many requests a session that is let in has lately made."""
        return min(self._turns / self._sessions, _MAX_TURNS)

    @property
    def per_second(self) -> float:
        return float(self._rates[0, 0, 0])

    @property
    def need(self) -> Resources:
        """What would serve the arrivals, and clear the queue within a window."""
        offered, unserved = self._rates @ self._service.weights * bool(self._service.count)
        offered = np.minimum(offered, np.maximum(self._present, self._held) + unserved)
        return Resources(*(np.maximum(offered, self._held) + self._backlog).tolist())

    def note(self, request: SlotRequest, turns: float = 1.0) -> None:
        self._arrived[0] += turns * _work(request)

    def note_unserved(self, request: SlotRequest, served: SlotRequest | None = None) -> None:
        """All of a request that has been noted, or all but the `served` part."""
        self._arrived[1] += _work(request) if served is None else _work(request) - _work(served)

    def note_served(self, request: SlotRequest) -> None:
        if not request.is_returning:
            kept = 1 - 1 / _SESSIONS_REMEMBERED
            self._sessions, self._turns = self._sessions * kept + 1, self._turns * kept
        self._turns = min(self._turns + 1, self._sessions * _MAX_TURNS)

    def note_rejected(self, request: SlotRequest, now: float) -> None:
        """A newcomer that was refused stands for its whole conversation, however often it tries."""
        name = hash((request.tenant, request.session))
        if request.is_returning:
            self.note_unserved(request)
        if request.is_returning or name in self._rejected:
            return
        if len(self._rejected) < _MAX_TURNED_AWAY:
            self._rejected[name] = now
        self.note(request, self.turns - 1)
        self._arrived[1] += self.turns * _work(request)

    def is_retry(self, request: SlotRequest) -> bool:
        return (
            not request.is_returning and hash((request.tenant, request.session)) in self._rejected
        )

    def tick(
        self,
        now: float,
        window_seconds: float,
        held: Resources,
        waiting: Resources,
        backlog: Resources,
    ) -> None:
        """`backlog` is the waiters' slot-seconds and token-seconds."""
        self._present = np.add(held, waiting)
        seconds, self._at = (0.0 if self._at is None else now - self._at), now
        if seconds <= 0:
            return
        fresh = -math.expm1(-seconds / window_seconds)
        self._rates += fresh * (self._arrived / seconds - self._rates)
        self._arrived[:] = 0
        self._held += fresh * (np.array(held) - self._held)
        self._backlog += fresh * (np.array(backlog) / window_seconds - self._backlog)
        while self._rejected:
            name, at = next(iter(self._rejected.items()))
            if now - at < window_seconds:
                break
            del self._rejected[name]
