"""The overload benchmark's workload, on the fake clock."""

import heapq
import random
from itertools import count

from kvtier_bench.overload import workload as w
from kvtier_bench.overload.figures import Reading, Record, Request

import kvtier
from kvtier.policy.admission.claim import ClaimState
from tests.server.admission.rig import Rig

_CALL = 0.002
"""The mean delay of a call, in service times: a millisecond in the benchmark."""


class Surge(Rig):
    """Each process is a generator that yields how long it sleeps. A claim's news wakes it early."""

    def __init__(self, workload, **settings):
        self.record, self._events, self._serial, self._sleepers = Record(), [], count(), {}
        self._dice = random.Random(0)
        super().__init__(**w.settings(1.0) | settings)
        for worker in range(w.WORKERS):
            self.offer(w.WORKER_SLOTS, w.WORKER_TOKENS, w.MODEL, worker)
        self.offer(w.FALLBACK_SLOTS, model=w.FALLBACK)
        self.model = self.admission.models[w.MODEL]
        for conversation in workload.conversations():
            self._at(conversation.at, self._talk(conversation))
        self._at(0, self._tick())
        while self._events[0][0] < sum(workload.phases):
            self.now, _, box = heapq.heappop(self._events)
            if box and (pause := next(process := box.pop(), None)):
                self._sleepers[pause[1]] = self._at(self.now + pause[0], process)
        self.record.steps_up, self.record.steps_down = (
            self.model.ladder.ups,
            self.model.ladder.downs,
        )

    def _at(self, at, process):
        heapq.heappush(self._events, (at, next(self._serial), box := [process]))
        return box

    def changed(self, claim):
        if box := self._sleepers.pop(claim, None):
            self._sleepers[claim] = self._at(self.now, box.pop())

    def _tick(self):
        while True:
            self.admission.tick(self.now)
            model, scheduler = self.model, self.model.scheduler
            share = scheduler.held_tokens / scheduler.capacity.tokens
            reading = Reading(self.now, model.load, model.ladder.step, share, len(scheduler.queue))
            self.record.readings.append(reading)
            yield 0.2, None

    def _talk(self, conversation):
        for number, turn in enumerate(conversation.turns):
            yield turn.thinking, None
            request = Request(self.now, conversation.is_paid, number > 0)
            names = {"tenant": w.tenant_of(conversation), "session": conversation.id}
            try:
                claim = self.ask(
                    turn.tokens,
                    turn.expected_output,
                    old=number > 0,
                    model=w.MODEL,
                    wait=w.RETRY_POLICY,
                    **names,
                )
            except kvtier.Overloaded:
                self.record.requests.append(request)
                return
            if claim.state is ClaimState.WAITING:
                request.estimate = claim.wait_seconds
            if is_in := (yield from self._wait(claim)):
                request.wait = self.now - request.at
            self.record.requests.append(request)
            if not is_in or not (yield from self._serve(claim, turn, request)):
                return

    def _wait(self, claim):
        end = self.now + w.RETRY_POLICY
        while claim.state is ClaimState.WAITING and self.now < end - 1e-9:
            yield end - self.now, claim
        self.admission.stop_waiting(claim, self.now)
        return claim.state is ClaimState.HELD

    def _serve(self, claim, turn, request):
        output = min(turn.output, claim.advice.max_output_tokens or 10**6)
        reserved = min(output, claim.request.output_tokens)
        left = w.service_time(claim.request.tokens, reserved)
        if not (yield from self._work(claim, left, request)):
            return False
        if output > reserved:
            self.admission.grow(claim, claim.tokens + output - reserved, self.now)
            while claim.more_tokens:
                yield w.RETRY_POLICY, claim
            if not (yield from self._work(claim, w.service_time(0, output - reserved), request)):
                return False
        self.release(claim)
        return True

    def _work(self, claim, left, request):
        left += self._dice.expovariate(1 / _CALL)
        while left > 1e-9:
            began = self.now
            yield left, claim
            left -= self.now - began
            if claim.asked_at is not None and left > 1e-9:
                request.yields += 1
                self.admission.give_way(claim, self.now)
                if not (yield from self._wait(claim)):
                    return False
        return True
