"""Conversations that go to a random node at each call, and what each answer must be.

A session has one caller, and every save ends in fresh tokens. So once a save or a delete is
acknowledged, no earlier save that got no answer may become the history.
"""

import contextlib
import itertools
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

import kvtier
from kvtier_bench import pure_kv
from kvtier_bench.network.site import CALL_SECONDS, GRACE_SECONDS, POLL_SECONDS, SPEC, Node
from kvtier_bench.soak.record import Record, Violation

Tokens = tuple[int, ...]
"""Empty for a session that does not exist. The first token names a life, from save to delete."""

LATE_SECONDS = 5.0
"""How far a call may pass its time-out, on a busy machine."""
_CLOCK_SECONDS = 5.0
"""Nodes order calls by their clocks, if they could not tell each other. Those agree this well."""
_MAX_TOKENS = 2500
_lives = itertools.count(1)


@dataclass(eq=False)
class Talk:
    name: str
    known: Tokens = ()
    """The last that was acknowledged."""
    doubts: set[Tokens] = field(default_factory=set)
    """What the calls since then that were not would have made of it."""
    past: set[Tokens] = field(default_factory=lambda: {()})
    life: int = field(default_factory=lambda: next(_lives))
    deleted_at: dict[int, float] = field(default_factory=dict)
    """By life, when its delete was acknowledged."""
    unsettled_at: float = -np.inf
    """When a call last ended that the other nodes may not know of."""
    has_strays: bool = False
    """Whether there has been such a call, which any later save may run into."""
    is_doomed: bool = False

    def judge(self, found: Tokens, began_at: float, is_unchecked: bool) -> None:
        """A node that can't reach S3 says so, and may then be stale for as long as the grace."""
        if found == self.known or found in self.doubts:
            return
        since_seconds = began_at - self.deleted_at.get(found[0] if found else 0, np.inf)
        if since_seconds > (POLL_SECONDS + GRACE_SECONDS if is_unchecked else 0):
            message = f"{self.name} is served {since_seconds:.1f} s after its delete"
            raise Violation("wrong answer", message)
        if not (is_unchecked and found in self.past):
            kind = "an earlier history" if found in self.past else "a history that nobody saved"
            message = f"{self.name} has {kind} of {len(found)} tokens, not its {len(self.known)}"
            raise Violation("lost history", message)


@dataclass
class Caller:
    nodes: list[Node]
    record: Record
    rng: random.Random

    def step(self, talk: Talk) -> None:
        node, rng = self.rng.choice(self.nodes), self.rng
        is_settled = time.monotonic() - talk.unsettled_at > _CLOCK_SECONDS
        kinds = [self.turn] * 10 + [self.read] * 4 + [self.restore] * 3 + [self.locate, self.drop]
        kind = self.delete if talk.is_doomed else rng.choice(kinds + [self.delete] * 2 * is_settled)
        if talk.known or is_settled:
            with contextlib.suppress(kvtier.Unavailable):
                kind(node, talk)

    @contextlib.contextmanager
    def _call(self, kind: str, node: Node, talk: Talk, **details: object) -> Iterator[float]:
        began_at, outcome, said = time.monotonic(), "done", ""
        try:
            yield began_at
        except kvtier.Error as error:
            outcome, said = type(error).__name__, str(error)
            raise
        finally:
            seconds = time.monotonic() - began_at
            details |= {"seconds": round(seconds, 3), "outcome": outcome, "said": said}
            self.record.note(kind, node=node.name, session=talk.name, **details)
            self.record.count(f"calls.{kind} {outcome}")
            self.record.peak(f"longest_milliseconds.{kind}", int(1000 * seconds))
            if seconds > CALL_SECONDS + LATE_SECONDS:
                message = f"a {kind} with a time-out of {CALL_SECONDS:.0f} s took {seconds:.1f} s"
                self.record.violate(Violation("hang", message))

    def _fresh(self) -> Tokens:
        return tuple(self.rng.choices(range(50_000), k=self.rng.randint(4, 300)))

    def turn(self, node: Node, talk: Talk) -> None:
        kept, rng, began_at = talk.known or (talk.life,), self.rng, time.time()
        is_edit = len(kept) > _MAX_TOKENS or rng.random() < 0.1
        prompt = kept[: rng.randint(1, len(kept)) if is_edit else None] + self._fresh()
        into = pure_kv.poisoned(len(prompt), SPEC)
        with self._call("restore", node, talk):
            got = node.cache.restore(talk.name, into, prompt)
        self._check_bytes(into, got, [prompt])
        tokens, waits = prompt + self._fresh(), rng.random() < 0.95
        replace = is_edit or bool(talk.doubts)
        # An engine gives the turn's start, which must not pass for a time before the last delete.
        is_timed = (
            time.monotonic() - max(talk.deleted_at.values(), default=0.0) > 4 * _CLOCK_SECONDS
        )
        talk.past.add(tokens)
        talk.doubts.add(tokens)
        try:
            with self._call("save", node, talk, tokens=len(tokens), waits=waits, replace=replace):
                node.cache.save(
                    *(talk.name, tokens, pure_kv.kv_for(tokens, SPEC)),
                    replace=replace,
                    wait_for_s3=waits,
                    began_at=began_at if is_timed else None,
                )
            if waits:
                talk.known, talk.doubts = tokens, set()
        except kvtier.Conflict:
            # The node had not heard of the latest history, or has kept this one as a branch.
            talk.doubts.remove(tokens)
            self.record.count("conflicts." + ("with a stray" if talk.has_strays else "stale node"))
        finally:
            if tokens in talk.doubts:
                talk.unsettled_at, talk.has_strays = time.monotonic(), True

    def _unchecked(self, node: Node) -> tuple[int, int]:
        return node.starts, node.admin.counters()["unchecked_histories"]

    def read(self, node: Node, talk: Talk) -> Tokens:
        before, found = self._unchecked(node), Tokens()
        with contextlib.suppress(kvtier.SessionNotFound), self._call("read", node, talk) as at:
            found = tuple(node.cache.history(talk.name))
        talk.judge(found, at, self._unchecked(node) != before)
        return found

    def restore(self, node: Node, talk: Talk) -> None:
        """Of the stored history."""
        before, into = self._unchecked(node), pure_kv.poisoned(2 * _MAX_TOKENS, SPEC)
        with contextlib.suppress(kvtier.SessionNotFound):
            with self._call("restore", node, talk):
                got = node.cache.restore(talk.name, into)
            stale = talk.past if self._unchecked(node) != before else ()
            self._check_bytes(into, got, [talk.known, *talk.doubts, *stale])

    def _check_bytes(self, into: pure_kv.Pairs, got: kvtier.Restored, any_of: list[Tokens]) -> None:
        found = np.stack([tensor.view(np.uint8) for pair in into for tensor in pair])

        def is_of(tokens: Tokens) -> bool:
            kv = pure_kv.kv_for(tokens[: got.ready], SPEC)
            expected = np.stack([tensor.view(np.uint8) for pair in kv for tensor in pair])
            return np.array_equal(found[:, :, : got.ready], expected)

        if got.ready and not any(is_of(one) for one in any_of if len(one) >= got.ready):
            raise Violation("wrong byte", f"a restore of {got.by_tier} has another history's KV")
        for tier, tokens in got.by_tier.items():
            self.record.count(f"hit_tokens.{tier}", tokens)

    def is_passed_on(self, giver: Node, taker: Node, tier: str) -> bool:
        """Whether all of a new session's KV gets from one to the other through this tier."""
        name, tokens = f"probe-{self.rng.random()}", self._fresh()
        giver.cache.save(name, tokens, pure_kv.kv_for(tokens, SPEC))
        if tier == "s3":
            giver.admin.move(name, tier)
            giver.admin.flush()
        got = taker.cache.restore(name, into := pure_kv.poisoned(len(tokens), SPEC))
        self._check_bytes(into, got, [tokens])
        return got.by_tier == {tier: len(tokens)}

    def locate(self, node: Node, talk: Talk) -> None:
        with self._call("locate", node, talk):
            found = {one.address for one in node.client.locate(talk.name)}
        if not found or not found <= {f"{one.host.address}:7000" for one in self.nodes}:
            raise Violation("wrong answer", f"locate names {sorted(found)}")

    def drop(self, node: Node, talk: Talk) -> None:
        with self._call("drop", node, talk):
            node.cache.drop(talk.name)

    def delete(self, node: Node, talk: Talk) -> None:
        """One that gets no answer is repeated, until a node acknowledges it."""
        was_doomed, talk.is_doomed = talk.is_doomed, True
        talk.doubts.add(())
        with self._call("delete", node, talk):
            node.cache.delete(talk.name)
        talk.deleted_at[talk.life] = time.monotonic()
        talk.known, talk.doubts, talk.life, talk.is_doomed = (), set(), next(_lives), False
        if was_doomed:
            talk.unsettled_at, talk.has_strays = time.monotonic(), True
