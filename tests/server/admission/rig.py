"""Admission's decisions, on a fake clock."""

import math
from itertools import count

from kvtier.policy.admission.admission import Admission
from kvtier.policy.admission.capacity import WorkerCapacity
from kvtier.policy.admission.claim import ClaimState, SlotRequest
from kvtier.policy.admission.rules import Rank
from kvtier.server.admission.settings import CapacitySettings

MODEL = "big"
TICK = 0.1
EPOCH = 1_900_000_000
"""Unix time at 0 on the fake clock: 2030-03-17T17:46:40Z."""


class Rig:
    def __init__(self, slots=math.inf, tokens=math.inf, **settings):
        self.now = 0.0
        self.granted = []
        self.steps = []
        self.admission = Admission(
            CapacitySettings(**settings).rules, self, lambda: EPOCH + self.now
        )
        self._sessions = count()
        self.offer(slots, tokens)
        self.model = self.admission.models[MODEL]
        self.scheduler = self.model.scheduler
        self.admission.tick(self.now)

    def changed(self, claim):
        if claim.state is ClaimState.HELD and claim not in self.granted:
            self.granted.append(claim)

    def waited(self, rank, seconds):
        assert seconds >= 0

    def stepped(self, model, kind, is_on, load):
        self.steps.append((kind.label, is_on))

    def offer(self, slots=math.inf, tokens=math.inf, model=MODEL, worker=0):
        self.admission.offer(
            model, worker, WorkerCapacity(slots, tokens, token_bytes=100), self.now
        )

    def reload(self, **settings):
        self.admission.change_rules(CapacitySettings(**settings).rules)

    def ask(self, tokens=10, output=0, *, rank=None, old=False, wait=math.inf, **more):
        more = {"tenant": "t", "session": f"s{next(self._sessions)}", "model": MODEL} | more
        rank = rank and Rank[rank.upper()]
        request = SlotRequest(
            tokens=tokens, output_tokens=output, rank=rank, is_returning=old, **more
        )
        return self.admission.arrive(request, wait, self.now)

    def release(self, claim):
        self.admission.release(claim, self.now, is_done=True)

    def sleep(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            self.admission.tick(self.now)

    def drain(self):
        """Release the holders one by one. Gives the waiters in the order in which they got in."""
        before = len(self.granted)
        while self.scheduler.holders:
            self.release(next(iter(self.scheduler.holders)))
        return self.granted[before:]

    def climb(self):
        """Raise the load far above every trigger, with waiters that then leave."""
        holder = self.ask(old=True)
        self.sleep(1)
        self.release(holder)
        for _ in range(800):
            claim = self.ask(old=True, tenant="crowd")
            self.admission.release(claim, self.now, is_done=False)
        self.sleep(TICK)


def held(*claims):
    return [claim.state is ClaimState.HELD for claim in claims]
