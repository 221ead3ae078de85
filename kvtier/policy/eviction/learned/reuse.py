"""Turns uses into requests, sorts their chunks into cohorts, and trains the hazard on them."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from kvtier.core.snapshots import is_snapshot_key
from kvtier.policy.eviction.base import Use
from kvtier.policy.eviction.learned.cohort import SHARED_FORKS, Cohort, Ghosts
from kvtier.policy.eviction.learned.features import (
    EXPECTED,
    Return,
    describe,
    describe_passed,
    describe_shared,
)
from kvtier.policy.eviction.learned.hazard import Hazard
from kvtier.policy.eviction.learned.sample import RequestSample
from kvtier.policy.index import Chunk

_MAX_COHORTS = 6
_MAX_OPEN = 4096
_OPEN_SECONDS = 600.0
_SNAPSHOT_MEMORY = 1000
_state = attrgetter("state")

_Run = tuple[int, Cohort | None]
"""A chain's chunks before this place, and after the previous run, were last in this cohort."""


class _Open(NamedTuple):
    """A restore, which a save may yet complete."""

    at: float
    last_key: bytes
    runs: list[_Run]
    cohorts: list[Cohort]


class Reuse:
    """A chunk's `state` is its cohort.

    A restore counts as a whole request at once, since no save need follow. If one does, it takes
    back the restore's cohorts and makes them anew, from the same past and the longer chain.
    """

    def __init__(self) -> None:
        self.hazard = Hazard()
        self.sample = RequestSample()
        self.ghosts = Ghosts(self.sample)
        self.requests = 0
        self._open: OrderedDict[tuple[bytes, bytes], list[_Open]] = OrderedDict()
        # Short last chunks that were there when their cohort came back, and those then of use.
        self._short_chances = 1.0
        self._short_reuses = 0.5
        self.short_share = 0.5
        """How often a short last chunk is of use when the chunks before it are."""
        self.older_snapshot_share = 0.5
        """How often a restore takes a snapshot that its conversation has gone on from."""
        self._snapshot_hits = 1

    def used(self, chain: Sequence[Chunk], use: Use) -> None:
        if not chain:
            return
        last = chain[-1]
        whole = len(chain) - _hangs_on(chain, use)
        opened = self._take_open(chain, whole, use) if use.is_save else None
        arrived = opened.at if opened else use.now
        runs = self._past(chain, whole, opened.runs if opened else [], arrived)
        if is_snapshot_key(last.info.key):
            if not use.is_save:
                self._snapshot_hits = min(self._snapshot_hits + 1, _SNAPSHOT_MEMORY)
                error = is_passed(last) - self.older_snapshot_share
                self.older_snapshot_share += error / self._snapshot_hits
        elif whole < len(chain) and last.state is not None and not opened:
            self._short_reuses += 1
        self.short_share = min(max(self._short_reuses / self._short_chances, 0.001), 1.0)
        if opened:
            for cohort in opened.cohorts:
                self.sample.cancel(cohort.ticket)
        else:
            self.requests += 1
            self.hazard.note_request(use.now)
        cohorts = self._regroup(chain, runs, use, arrived, opened)
        last.state = chain[whole - 1].state
        if not use.is_save or use.is_interim:
            self._keep_open(
                chain[whole - 1], _Open(arrived, chain[whole - 1].info.key, runs, cohorts), use
            )
        elif not is_snapshot_key(last.info.key):
            self._note_passed(chain, runs, arrived, use.now)
        self.hazard.train(self.sample, use.now)

    def short_forgotten(self, chunk: Chunk) -> None:
        """A short last chunk has left the index."""
        if is_passed(chunk) and not is_snapshot_key(chunk.info.key):
            self._short_chances += 1
            if self._short_chances > 1000:
                self._short_chances /= 2
                self._short_reuses /= 2

    def adopt(self, chunk: Chunk) -> Cohort:
        """The chunk's cohort. One that an earlier run left gets a cohort with no features."""
        cohort: Cohort | None = chunk.state
        if cohort is None:
            start, end = chunk.info.start, chunk.info.start + chunk.info.tokens
            # Branches get cohorts of their own, so that one's priority is not another's.
            cohort = parent.state if (parent := chunk.parent) and parent.children == 1 else None
            if cohort and not cohort.ticket and cohort.at == chunk.used_at and cohort.end == start:
                cohort.end = end
            else:
                cohort = Cohort(chunk.used_at, start, end)
            chunk.state = cohort
        return cohort

    def adopt_all(self, chunks: Iterable[Chunk]) -> None:
        """As `adopt`, for chunks that have no cohort, parents first. A start has millions."""
        last: Chunk | None = None
        for chunk in chunks:
            parent = chunk.parent
            if last and parent is last and last.children == 1 and last.used_at == chunk.used_at:
                cohort = chunk.state = last.state
                cohort.end += chunk.info.tokens
            else:
                self.adopt(chunk)
            last = chunk

    def _keep_open(self, last: Chunk, restore: _Open, use: Use) -> None:
        if use.session is None:
            key = b"", last.info.key
            waiting = self._open.pop(key, [])[-7:]
        else:
            key, waiting = (last.info.namespace, use.session), []
            self._open.pop(key, None)
        self._open[key] = [*waiting, restore]
        if len(self._open) > _MAX_OPEN:
            self._open.popitem(last=False)

    def _take_open(self, chain: Sequence[Chunk], whole: int, use: Use) -> _Open | None:
        """The restore that this save completes: its session's, or else its longest prefix's."""
        if use.session is not None:
            key = chain[0].info.namespace, use.session
        else:
            keys = ((b"", chunk.info.key) for chunk in reversed(chain) if chunk.state is not None)
            key = next(filter(self._open.__contains__, keys), (b"", b""))
        waiting = self._open.get(key)
        if not waiting:
            return None
        restore = waiting.pop()
        if not waiting:
            del self._open[key]
        stop = restore.runs[-1][0]
        if use.now - restore.at > _OPEN_SECONDS or stop > whole:
            return None
        if chain[stop - 1].info.key == restore.last_key:
            return restore
        # A short chunk with a cohort of its own, which the save replaces, still tells its past.
        return restore if restore.cohorts[-1].end < _end(chain[stop - 1]) else None

    def _past(
        self, chain: Sequence[Chunk], whole: int, known: list[_Run], arrived: float
    ) -> list[_Run]:
        """Extend `known` to the chain's whole chunks, and record the reuses that this reveals."""
        runs = list(known)
        at = done = known[-1][0] if known else 0
        found: list[_Run] = []
        recall = self.ghosts.recall
        for cohort, members in groupby(map(_state, chain[at:whole])):
            stop = at + len(list(members))
            if cohort is not None:
                found.append((stop, cohort))
            else:
                found += [(at + place + 1, ghost) for place, ghost in recall(chain[at:stop])]
            at = stop
        for stop, cohort in found:
            assert cohort is not None
            last = chain[stop - 1].info
            tokens = last.start + last.tokens - max(chain[done].info.start, cohort.start)
            self.sample.reuse(cohort.ticket, tokens / (cohort.end - cohort.start), arrived)
            if runs and runs[-1][1] is cohort:
                runs.pop()
            runs.append((stop, cohort))
            done = stop
        return [*runs, (whole, None)] if done < whole else runs

    def _regroup(
        self,
        chain: Sequence[Chunk],
        runs: list[_Run],
        use: Use,
        arrived: float,
        opened: _Open | None,
    ) -> list[Cohort]:
        """Cut the chain where requests part ways, and make each piece a cohort."""
        old = [(stop, cohort) for stop, cohort in runs if cohort is not None]
        pieces: list[tuple[int, Cohort | None, int]] = []
        for at, (stop, cohort) in enumerate(old):
            end = _end(chain[stop - 1])
            forks = cohort.forks if end == cohort.end else 0
            following = old[at + 1][1] if at + 1 < len(old) else None
            if following is not None:
                parts = following.at != cohort.at and following.turn != cohort.turn
            else:
                # A restore may end early only because the rest was evicted.
                parts = use.is_save and (end < cohort.end or forks > 0)
            if parts or forks >= SHARED_FORKS:
                pieces.append((stop, cohort, forks + parts))
        while len(pieces) >= _MAX_COHORTS:
            del pieces[1]
        whole = runs[-1][0]
        if not pieces or pieces[-1][0] < whole:
            is_own = bool(old) and old[-1][1].forks < SHARED_FORKS
            if pieces and old and pieces[-1][0] == old[-1][0]:
                is_own = is_own and pieces[-1][2] < SHARED_FORKS and _follows(chain, old[-1])
            pieces.append((whole, old[-1][1] if is_own else None, 0))
        new_tokens = max(use.tokens - (_end(chain[old[-1][0] - 1]) if old else 0), 0)
        passed_tokens = 0
        if old and old[-1][1].forks < SHARED_FORKS:
            passed_tokens = max(old[-1][1].end - _end(chain[old[-1][0] - 1]), 0)
        family, first = chain[0].info.namespace, 0
        cohorts = []
        for stop, past, forks in pieces:
            members = chain[first:stop]
            if opened and first < opened.runs[-1][0] and forks >= SHARED_FORKS:
                # Other requests have used these since the restore, and what they left stands.
                members = [chunk for chunk in members if chunk.state in opened.cohorts]
            cohort = Cohort(use.now, chain[first].info.start, _end(chain[stop - 1]))
            cohort.priority, cohort.forks = use.priority, forks
            cohort.priority_session = use.session if use.priority > 1 else None
            if (
                past
                and past.priority_session not in (None, use.session)
                and past.priority > use.priority
            ):
                cohort.priority, cohort.priority_session = past.priority, past.priority_session
            cohort.context_tokens = use.prompt_tokens + (use.output_tokens or 0)
            came = _next_turn(past, cohort, use, arrived) if past else None
            if is_shared := forks >= SHARED_FORKS:
                cohort.features = describe_shared(forks, cohort.turn, came)
            else:
                cohort.features = describe(
                    use,
                    came,
                    forks=forks,
                    turn=cohort.turn,
                    own_tokens=cohort.end - cohort.start,
                    new_tokens=new_tokens,
                    passed_tokens=passed_tokens,
                    family=family,
                )
            # One busy system prompt would otherwise take up half of the sample.
            if members and (not is_shared or cohort.turn < 64 or cohort.turn % 16 == 0):
                cohort.ticket = self.sample.begin(cohort.features, use.now)
            for chunk in members:
                chunk.state = cohort
            if is_shared:
                family = chain[stop - 1].info.key
            cohorts.append(cohort)
            first = stop
        return cohorts

    def _note_passed(
        self, chain: Sequence[Chunk], runs: list[_Run], arrived: float, now: float
    ) -> None:
        """If the chain branches off within a cohort, what it has left behind is learned apart.

        After an edit or a summary, that is a context which nobody will send again.
        """
        stop, cohort = runs[-2] if runs[-1][1] is None and len(runs) > 1 else runs[-1]
        if cohort is None or stop == len(chain) or cohort.forks >= SHARED_FORKS:
            return
        end = _end(chain[stop - 1])
        if cohort.start < end < cohort.end and not cohort.features[1 + EXPECTED]:
            self.sample.lose(cohort.ticket, arrived)
            kept_share = (end - cohort.start) / (cohort.end - cohort.start)
            cohort.features, cohort.start = describe_passed(cohort.features, kept_share), end
            cohort.ticket = self.sample.begin(cohort.features, now, max(now - cohort.at, 0.0))


def is_passed(last: Chunk) -> bool:
    """Whether a later use has gone by this short chunk or snapshot, through its parent."""
    parent = last.parent
    return parent is not None and parent.state is not None and parent.state is not last.state


def _end(chunk: Chunk) -> int:
    return chunk.info.start + chunk.info.tokens


def _hangs_on(chain: Sequence[Chunk], use: Use) -> bool:
    """Whether the last chunk is short, and goes with the conversation's own chunks before it."""
    if len(chain) > 1 and is_snapshot_key(chain[-1].info.key):
        return True
    if len(chain) < 2 or chain[-1].info.tokens >= (use.chunk_tokens or chain[0].info.tokens):
        return False
    before: Cohort | None = chain[-2].state
    return before is None or before.forks < SHARED_FORKS - 1 or before.end != _end(chain[-2])


def _follows(chain: Sequence[Chunk], run: tuple[int, Cohort]) -> bool:
    """Whether the chain keeps most of the run's cohort, as a next turn with an edited end does."""
    stop, cohort = run
    return 2 * (_end(chain[stop - 1]) - cohort.start) > cohort.end - cohort.start


def _next_turn(past: Cohort, cohort: Cohort, use: Use, arrived: float) -> Return:
    """Make the cohort the next turn of `past`."""
    gap_seconds = max(arrived - past.at, 0.0)
    cohort.turn, cohort.gap_stats = past.turn + 1, _gap_stats(past.gap_stats, gap_seconds)
    added_tokens = use.prompt_tokens - past.context_tokens if past.context_tokens else None
    return Return(past.features, gap_seconds, cohort.gap_stats, added_tokens)


def _gap_stats(before: complex | None, gap_seconds: float) -> complex:
    """Smoothed as TCP smooths round-trip times."""
    gap = math.log(max(gap_seconds, 0.001))
    if before is None:
        return complex(gap, 0.5)
    error = gap - before.real
    return before + complex(error, abs(error) - before.imag) / 4
