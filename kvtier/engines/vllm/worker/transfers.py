"""A worker's loads and saves. One thread takes all those of a step, which share their calls."""

import functools
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from kvtier import Cache, Paged, SessionNotFound
from kvtier.client.arguments import check_prompt
from kvtier.client.connectors.ranks import RankJob, RankRestore, RankSave, Snapshot, Step, Turn
from kvtier.engines.vllm.daemon import Caches, DaemonClient
from kvtier.engines.vllm.geometry import KvCacheGeometry
from kvtier.engines.vllm.log import warn_rarely
from kvtier.engines.vllm.messages import Assignment, BlockTransfer, LoadJob, SaveJob
from kvtier.engines.vllm.worker.shards import Shard
from kvtier.engines.vllm.worker.state import StateShard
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
        shards: list[Shard | StateShard],
        assignment: Assignment,
        loaded: deque[LoadResult],
        saved: deque[int],
    ) -> None:
        """`saved` gets the number of each save whose blocks this worker has finished with."""
        self.load_tiers: deque[tuple[str, dict[str, int]]] = deque()
        """As in `WorkerMetadata`. Each is there before its load's result."""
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

    def _cache(self, weights: str, tenant: str, at: int) -> Cache:
        return self.caches.of(weights, tenant)[at]

    def _restores(self, load: LoadJob) -> list[RankRestore]:
        session, tokens, media, weights, tenant, *_ = load.transfer.sequence
        prompt = check_prompt(tokens, media)
        # A snapshot brings the block of its last token.
        end = load.transfer.end - (load.transfer.snapshot is not None)
        # So the daemon counts a snapshot as a hit of the tokens that no chunk brings.
        chunked = [end - end % part.block_tokens for part in self._geometry.parts]
        start = max([load.local_tokens, *chunked])
        return [
            RankRestore(
                f"load {load.number}/{shard.part}",
                share,
                functools.partial(self._cache, weights, tenant, at),
                session,
                prompt,
                into._replace(start=start) if isinstance(into, Snapshot) else into,
            )
            for at, (shard, share) in enumerate(self._shards)
            if (into := _kv(shard, load.transfer, end)) is not None
        ]

    def _end_load(self, load: LoadJob, parts: list[RankRestore] | None) -> None:
        _, tables, starts, end, _ = load.transfer
        self.load_tiers.append((load.request, _tiers(load, parts or [])))
        if self._geometry.has_one_table:
            ready = starts[0] if parts is None else min((one.ready for one in parts), default=end)
            block = self._geometry.block_tokens
            missing = tables[0][ready // block : end // block]
            self._loaded.append(LoadResult(load.request, missing, has_failed=False))
        else:
            has_failed = parts is None or any(part.ready < part.end for part in parts)
            self._loaded.append(LoadResult(load.request, [], has_failed))

    def _saves(self, save: SaveJob) -> list[RankSave]:
        session, tokens, media, weights, tenant, user = save.transfer.sequence
        prompt, turn = (
            check_prompt(tokens, media),
            Turn(
                save.began_at,
                save.stop,
                save.output_tokens,
                user,
                save.is_handoff,
                save.bare_tokens,
            ),
        )
        parts = []
        for at, (shard, share) in enumerate(self._shards):
            kv = _kv(shard, save.transfer, save.transfer.end)
            # The first part's save is enough to write the history.
            is_due = not (isinstance(shard, StateShard) and shard.part)
            if kv is not None or (session is not None and not share.stripe and is_due):
                name = f"save {save.number}/{shard.part}"
                cache = functools.partial(self._cache, weights, tenant, at)
                parts.append(RankSave(name, share, cache, session, prompt, kv, turn))
                turn = turn._replace(bare_tokens=0)  # Once is enough.
        return parts

    def _end_save(self, save: SaveJob, parts: list[RankSave] | None) -> None:
        for part in parts or ():
            if part.history_error is not None:
                message = "kvtier keeps the KV of a session without its history: %s"
                warn_rarely(message, part.history_error)
        self._saved.append(save.number)


def _tiers(load: LoadJob, parts: list[RankRestore]) -> dict[str, int]:
    """Those of the part with most tokens. A snapshot or a window stands for any others."""
    tiers = max((part.tiers for part in parts), key=Counter.total, default=Counter[str]()).copy()
    if any(part.ready < part.end for part in parts):
        return dict(tiers) if len(parts) == 1 else {}
    for tier in list(parts[-1].tiers)[:1] if parts else ():
        tiers[tier] += max(load.transfer.end - load.local_tokens - tiers.total(), 0)
    return dict(tiers)


def _kv(shard: Shard | StateShard, transfer: BlockTransfer, end: int) -> Paged | Snapshot | None:
    """What the shard has of a transfer, with attention's whole blocks up to `end`."""
    if isinstance(shard, StateShard):
        return transfer.snapshot and shard.snapshot(*transfer.snapshot)
    start, end = transfer.starts[shard.part], end - end % shard.spec.block_tokens
    return shard.paged(transfer.tables, start, end) if start < end else None
