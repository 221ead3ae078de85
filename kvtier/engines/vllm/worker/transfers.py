"""A worker's loads and saves. One thread takes all those of a step, which share their calls."""

import functools
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from kvtier import Cache, SessionNotFound
from kvtier.client.arguments import check_prompt
from kvtier.client.connectors.ranks import RankJob, RankRestore, RankSave, Step, Turn
from kvtier.engines.vllm.daemon import Caches, DaemonClient
from kvtier.engines.vllm.geometry import KvCacheGeometry
from kvtier.engines.vllm.log import warn_rarely
from kvtier.engines.vllm.messages import Assignment, LoadJob, SaveJob
from kvtier.engines.vllm.worker.shards import Shard
from kvtier.engines.vllm.worker.timing import TimingEvent

_Job = TypeVar("_Job", LoadJob, SaveJob)
_Part = TypeVar("_Part", bound=RankJob)


class LoadResult(NamedTuple):
    request: str
    failed_blocks: list[int]
    """Where vLLM can keep the head of a short load."""
    has_failed: bool
    """Where it can't, and must start over."""


class Transfers:
    """`load` and `save` never raise, and give a result for every job."""

    def __init__(
        self,
        daemon: DaemonClient,
        geometry: KvCacheGeometry,
        shards: list[Shard],
        assignment: Assignment,
        loaded: deque[LoadResult],
        saved: deque[int],
    ) -> None:
        """`saved` gets the number of each save whose blocks this worker has finished with."""
        self._loaded = loaded
        self._saved = saved
        self._daemon = daemon
        self._geometry = geometry
        self._engine = assignment.engine
        self._shards = [(shard, assignment.shares[shard.part]) for shard in shards]
        self.caches = Caches(daemon, [share.spec for _, share in self._shards])

    def load(self, loads: Sequence[LoadJob], mark: TimingEvent, give_up_at: float) -> None:
        self._run("a load", loads, self._restores, self._end_load, mark, give_up_at)

    def save(self, saves: Sequence[SaveJob], mark: TimingEvent, give_up_at: float) -> None:
        self._run("a save", saves, self._saves, self._end_save, mark, give_up_at)

    def _run(
        self,
        what: str,
        jobs: Sequence[_Job],
        split: Callable[[_Job], list[_Part]],
        end: Callable[[_Job, list[_Part] | None], None],
        mark: TimingEvent,
        give_up_at: float,
    ) -> None:
        """`end` gets a job's parts once all of them are over, or None if it never began."""
        unended = dict(enumerate(jobs))
        parts: dict[int, list[_Part]] = {}
        running: dict[RankJob, int] = {}

        def on_end(part: RankJob) -> None:
            at = running.pop(part)
            # A session that was deleted during its turn is no fault, and nothing of it may stay.
            if part.error is not None and not isinstance(part.error, SessionNotFound):
                self._daemon.note_failure(what, part.error)
            if running.keys().isdisjoint(parts[at]):
                end(unended.pop(at), parts[at])

        with self._daemon.trying(what):
            mark.wait()
            if time.monotonic() >= give_up_at:
                warn_rarely(f"kvtier drops {what} that has queued for all of its timeout")
            elif self._daemon.is_up:
                for at, job in enumerate(jobs):
                    with self._daemon.trying(what):
                        parts[at] = split(job)
                        running |= dict.fromkeys(parts[at], at)
                if running:
                    Step(self._daemon.client, self._engine, give_up_at, on_end).run(list(running))
        for at, job in unended.items():
            end(job, parts.get(at))

    def _cache(self, weights: str, at: int) -> Cache:
        return self.caches.of(weights)[at]

    def _restores(self, load: LoadJob) -> list[RankRestore]:
        (session, tokens, media, weights), tables, starts, end = load.transfer
        prompt = check_prompt(tokens, media)
        return [
            RankRestore(
                f"load {load.number}/{shard.part}",
                share,
                functools.partial(self._cache, weights, at),
                session,
                prompt,
                shard.paged(tables, starts[shard.part], end),
            )
            for at, (shard, share) in enumerate(self._shards)
            if starts[shard.part] < end
        ]

    def _end_load(self, load: LoadJob, parts: list[RankRestore] | None) -> None:
        _, tables, starts, end = load.transfer
        ready = min(starts) if parts is None else min((part.ready for part in parts), default=end)
        if self._geometry.has_one_table:
            block = self._geometry.block_tokens
            missing = tables[0][ready // block : end // block]
            self._loaded.append(LoadResult(load.request, missing, has_failed=False))
        else:
            self._loaded.append(LoadResult(load.request, [], has_failed=ready < end))

    def _saves(self, save: SaveJob) -> list[RankSave]:
        (session, tokens, media, weights), tables, starts, end = save.transfer
        prompt, turn = (
            check_prompt(tokens, media),
            Turn(save.began_at, save.stop, save.output_tokens),
        )
        parts = []
        for at, (shard, share) in enumerate(self._shards):
            start = starts[shard.part]
            kv = shard.paged(tables, start, end) if start < end else None
            if kv is not None or (session is not None and not share.stripe):
                name = f"save {save.number}/{shard.part}"
                cache = functools.partial(self._cache, weights, at)
                parts.append(RankSave(name, share, cache, session, prompt, kv, turn))
        return parts

    def _end_save(self, save: SaveJob, parts: list[RankSave] | None) -> None:
        for part in parts or ():
            if part.history_error is not None:
                message = "kvtier keeps the KV of a session without its history: %s"
                warn_rarely(message, part.history_error)
        self._saved.append(save.number)
