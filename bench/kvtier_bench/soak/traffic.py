"""Conversations: which call comes next, and whether its answer agrees with the ledger."""

import random
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvtier import Overloaded, SessionNotFound, Unavailable
from kvtier.wire.v1.admin_pb2 import MoveSessionRequest, SessionDetail
from kvtier_bench.soak.ledger import History, Ledger, Talk
from kvtier_bench.soak.node import Node
from kvtier_bench.soak.orders import CALL_SECONDS, SPECS, Answer, Call, Order, Way
from kvtier_bench.soak.record import Record, Violation
from kvtier_bench.soak.workers import Worker

MODELS = [*SPECS] * 8
"""One for each session."""
_BEAT_SECONDS = 1.0
_LONG_TOKENS = 2500
_STARVED_SECONDS = 120.0
_WAYS_TO_SAVE: list[Way] = ["plain", "plain", "layers", "future"]
_WAYS_TO_RESTORE: list[Way] = ["plain", "plain", "prefill", "prefill", "layers"]
# A call may end in these whenever there are faults. "Killed" is the soak's own.
_NO_ANSWER = ("Unavailable", "Overloaded", "Killed")


def fresh_tokens(rng: random.Random, count: int) -> tuple[int, ...]:
    return tuple(rng.getrandbits(32) for _ in range(count))


_SHARED_PROMPTS = [fresh_tokens(random.Random(count), count) for count in (256, 600, 800)]


class Caller:
    """Makes calls through one worker, for one thread. A method says whether it got an answer."""

    def __init__(
        self, worker: Worker, node: Node, ledger: Ledger, rng: random.Random, record: Record
    ) -> None:
        self._worker = worker
        self._node = node
        self._ledger = ledger
        self._rng = rng
        self._record = record

    def converse(self, is_done: Callable[[], bool]) -> None:
        """All callers wake on one beat, so that calls overlap though the machine mostly rests."""
        answered_at = time.monotonic()
        while not is_done():
            self._record.sleep(_BEAT_SECONDS - time.monotonic() % _BEAT_SECONDS)
            for _ in range(self._rng.randint(1, 3)):
                if self.step():
                    answered_at = time.monotonic()
            if time.monotonic() - answered_at > _STARVED_SECONDS:
                raise Violation(
                    "hang", f"every call of {self._worker.name} failed for {_STARVED_SECONDS:g} s"
                )

    def step(self) -> bool:
        rng = self._rng
        if rng.random() < 0.2:
            return self._intrude(rng.choice(self._ledger.talks))
        with self._ledger.borrow(rng) as talk:
            if talk.is_doomed:
                return self._delete(talk)
            # A read may need S3, and a save must also be tried while that is down.
            if talk.doubts and rng.random() < 0.7:
                return self.read(talk)
            if talk.doubts or not talk.known.version:
                return self._append(talk)
            weights = {
                self._append: 30,
                self._edit: 40 if len(talk.known.tokens) > _LONG_TOKENS else 6,
                self._restore_own: 45,
                self.read: 12,
                self._move: 3,
                self._drop: 2,
                self._delete: 3,
            }
            return rng.choices(list(weights), list(weights.values()))[0](talk)

    def ask(self, order: Order, *allowed: str) -> Answer:
        answer = self._worker.ask(order)
        what = f"{self._worker.name}, in a {order.call} of {order.session}: {answer.message}"
        if answer.violation:
            raise Violation(answer.violation, what)
        if answer.error not in ("", *_NO_ANSWER, *allowed):
            is_of_history = answer.error in ("SessionNotFound", "Conflict", "Error")
            raise Violation("lost history" if is_of_history else "wrong answer", what)
        is_self_sufficient = order.way == "prefill" and order.sends_tokens
        if is_self_sufficient and answer.error not in ("", "Killed"):
            raise Violation("wrong answer", f"though it could compute it all, {what}")
        return answer

    def read(self, talk: Talk, *allowed: str) -> bool:
        answer = self.ask(Order("session", talk.model, talk.name), *allowed)
        if not answer.error:
            talk.found(History(answer.version, tuple(answer.tokens), answer.metadata))
            self._record.count("histories.checked")
        return not answer.error

    def _append(self, talk: Talk) -> bool:
        rng = self._rng
        head = talk.known.tokens or rng.choice([(), *_SHARED_PROMPTS])
        if not talk.known.version and rng.random() < 0.2:
            head = rng.choice(self._ledger.talks).known.tokens[:_LONG_TOKENS]
        return self.save(talk, head)

    def _edit(self, talk: Talk) -> bool:
        kept = self._rng.randrange(len(talk.known.tokens))
        return self.save(talk, talk.known.tokens[:kept], if_version=talk.known.version)

    def save(self, talk: Talk, head: tuple[int, ...], **options: Any) -> bool:
        rng, old = self._rng, talk.known
        to_boundary = -len(head) % SPECS[talk.model].chunk_tokens
        count = rng.choice([to_boundary + rng.randint(-1, 1), rng.randint(1, 40), 300, 500])
        tokens = head + fresh_tokens(rng, max(1, count))
        if rng.random() < 0.2:
            options.setdefault("metadata", rng.randbytes(rng.choice([8, 4000])).hex())
        if rng.random() < 0.05:
            options.setdefault("wait_for_s3", True)
        new = History(old.version + 1, tokens, options.get("metadata", old.metadata))
        order = Order(
            "save",
            self._model(talk),
            talk.name,
            list(tokens),
            rng.choice(_WAYS_TO_SAVE),
            end=len(tokens) - rng.choices([0, 1, len(tokens)], [10, 9, 1])[0],
            options=options,
        )
        answer = self.ask(self._with_snapshots(order), *["Conflict"] * bool(talk.doubts))
        if not answer.error:
            self._check_version(talk, answer, new.version)
            talk.acknowledged(new)
            self._record.count("histories.acknowledged")
        elif answer.error != "Conflict":
            talk.doubts.append(new)
            self._record.count("histories.unanswered")
        return not answer.error

    def _with_snapshots(self, order: Order) -> Order:
        """At its end, at the last whole chunk, and anywhere."""
        spec, end = SPECS[order.model], order.end
        positions = {end, end - end % spec.chunk_tokens, self._rng.randint(0, end)} - {0}
        return replace(order, snapshots=sorted(positions)) if spec.state else order

    def _model(self, talk: Talk) -> str:
        return talk.model if self._rng.random() < 0.85 else self._rng.choice(["small", "revised"])

    def _restore_own(self, talk: Talk) -> bool:
        order = self._restoring(talk, talk.name, talk.known.tokens, self._rng.random() < 0.4)
        answer = self.ask(order)
        if not answer.error and (answer.version or not order.sends_tokens):
            self._check_version(talk, answer, talk.known.version)
        return not answer.error

    def _restoring(
        self, talk: Talk, session: str | None, tokens: tuple[int, ...], sends_tokens: bool
    ) -> Order:
        rng = self._rng
        end = rng.choice([len(tokens)] * 3 + [rng.randint(1, len(tokens))])
        start = rng.choice([0] * 4 + [rng.randint(0, end)])
        way = rng.choice(_WAYS_TO_RESTORE)
        model = self._model(talk)
        return Order("restore", model, session, list(tokens), way, start, end, sends_tokens)

    def _intrude(self, talk: Talk) -> bool:
        """Use a session's KV while another thread may be editing, dropping or deleting it."""
        rng, tokens = self._rng, talk.known.tokens or _SHARED_PROMPTS[0]
        session = rng.choice([talk.name, None])
        calls: list[Call] = ["restore", "save", "lookup", "prefetch"]
        call = rng.choices(calls, [6, 1, 1, 2])[0]
        if call == "restore":
            if rng.random() < 0.3:
                tokens = tokens[: rng.randrange(len(tokens))] + fresh_tokens(rng, 50)
            order = self._restoring(talk, session, tokens, sends_tokens=True)
        elif call == "save":
            order = self._with_snapshots(
                Order(call, talk.model, None, list(tokens), end=len(tokens))
            )
        else:
            order = Order(call, talk.model, session, list(tokens))
        # A restore that computed everything says nothing of the daemon.
        return not self.ask(order).error and order.way != "prefill"

    def _move(self, talk: Talk) -> bool:
        """As an operator would, and then restore from there."""
        request = MoveSessionRequest(session=talk.name, tier=self._rng.choice(["disk", "s3"]))
        self._record.note("move", session=talk.name, tier=request.tier)
        try:
            self._node.call(request, SessionDetail, CALL_SECONDS)
        except SessionNotFound:
            talk.found(History())
        except (Unavailable, Overloaded):
            return False
        return self._restore_own(talk)

    def _drop(self, talk: Talk) -> bool:
        answer = self.ask(Order("drop", talk.model, talk.name))
        if not answer.error and not answer.existed:
            talk.found(History())
        return not answer.error

    def _delete(self, talk: Talk) -> bool:
        if self.ask(Order("delete", talk.model, talk.name)).error:
            talk.is_doomed, talk.doubts = True, [History()]
            return False
        talk.acknowledged(History())
        if talk.is_doomed or self._rng.random() < 0.3:
            self._ledger.retire(talk)
        return True

    @staticmethod
    def _check_version(talk: Talk, answer: Answer, version: int) -> None:
        if answer.version != version:
            raise Violation(
                "lost history", f"{talk.name} is at version {answer.version}, not {version}"
            )
