"""The outcomes of a program that calls `Cache` itself, for which each restore is a request.

Such a program may also ask first and restore only what is there, or meet an error and then compute.
Its misses would go uncounted, and all else look like hits. So a prompt that was asked about in vain
counts as computed once it is saved, and a restore of a head of one counts for all of it.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from kvtier.client.connection.link import DaemonLink
from kvtier.client.outcomes.outcome import Contact, KeyPart, Model, Outcome
from kvtier.client.results import Restored
from kvtier.core.limits import MAX_REMEMBERED_TOKENS
from kvtier.core.prompt import Prompt
from kvtier.core.rope import Rope
from kvtier.core.snapshots import split_spec
from kvtier.core.spec import ModelSpec, state_bytes

_REMEMBERED_QUESTIONS = 64
_taken: ContextVar[list[Outcome] | None] = ContextVar("taken", default=None)


@contextlib.contextmanager
def taking_outcomes() -> Iterator[list[Outcome]]:
    """Those of the restores inside go to the list, for a caller that will report them itself."""
    token = _taken.set(taken := list[Outcome]())
    try:
        yield taken
    finally:
        _taken.reset(token)


def model_of(spec: ModelSpec) -> Model:
    shown, state = split_spec(spec)
    if state is None or not spec.layers:
        return Model(shown)
    # All of a hybrid's spec goes into the salt that the daemon sees.
    size = KeyPart("recurrent state", f"{state_bytes(spec)} bytes", "salt")
    return Model(shown, (KeyPart("salt", spec.salt, "salt"), size))


@dataclass(eq=False)
class Question:
    """A lookup, a plan, or a restore that has failed."""

    session: str | None
    prompt: Prompt
    start: int
    contact: Contact
    is_hit: bool
    at: float = field(default_factory=time.monotonic)


class RestoreOutcomes:
    """For one binding."""

    def __init__(self, link: DaemonLink, spec: ModelSpec, tenant: str = "") -> None:
        self._link = link
        self._model = model_of(spec)._replace(tenant=tenant)
        # Every rank restores each request, so the first speaks for all.
        self._is_on = spec.rank == 0
        self._open: deque[Question] = deque(maxlen=_REMEMBERED_QUESTIONS)

    def asked(self, question: Question) -> None:
        # One token is a probe of the daemon.
        is_kept = 1 < len(question.prompt) <= MAX_REMEMBERED_TOKENS
        if self._is_on and is_kept and _taken.get() is None:
            self._take(question.prompt.tokens.__eq__)
            self._open.append(question)

    def restored(
        self,
        session: str | None,
        prompt: Prompt | None,
        tokens: int,
        result: Restored,
        contact: Contact,
        offered: int,
    ) -> None:
        """The daemon has `offered` to load the tokens up to there."""
        if not (self._is_on and tokens):
            return
        if self._open and prompt is not None:
            ours = prompt.tokens
            for one in self._take(lambda asked: ours.starts_with(asked) or asked.starts_with(ours)):
                if len(one.prompt) > tokens and one.is_hit and one.session == session:
                    prompt, tokens = one.prompt, len(one.prompt)
        start = result.ready - result.loaded - result.recomputed
        outcome = Outcome(self._model, session, tokens, lambda: prompt, contact, start)
        outcome.tiers, outcome.stored_tokens = dict(result.by_tier), offered
        if (taken := _taken.get()) is None:
            self._link.outcomes.add(outcome)
        else:
            taken.append(outcome)

    def saving(self, prompt: Prompt) -> None:
        heads = self._take(prompt.tokens.starts_with)
        if heads and not (last := heads[-1]).is_hit:
            asked = last.prompt
            outcome = Outcome(self._model, last.session, len(asked), lambda: asked, last.contact)
            outcome.engine_tokens, outcome.at = last.start, last.at
            self._link.outcomes.add(outcome)

    def _take(self, fits: Callable[[Rope], bool]) -> list[Question]:
        taken = []
        for question in self._open.copy():
            if fits(question.prompt.tokens):
                with contextlib.suppress(ValueError):  # Another thread has taken it.
                    self._open.remove(question)
                    taken.append(question)
        return taken
