"""The parts that ask what grows: with a context's chunks, with its media, and with time."""

import statistics
from collections.abc import Iterator, Sequence

from kvtier.core.spec import block_bytes
from kvtier.core.units import format_size
from kvtier_bench.errors import require
from kvtier_bench.server.actors import call_all
from kvtier_bench.server.meter import Cpu, Meter
from kvtier_bench.server.rig import Rig
from kvtier_bench.server.sizes import PAGE, TURN_TOKENS
from kvtier_bench.server.workers import KEPT_SMALL
from kvtier_bench.stats import Series, timed
from kvtier_bench.targets import Row, time_row
from kvtier_bench.worker import Context, Worker

_CHUNK_BYTES = PAGE.chunk_tokens * block_bytes(PAGE)
_RESTORES = 4
_MEMORY_READINGS = 8
_RESTORE, _SAVE, _WRITTEN = "restore", "save, to host memory", "save, until it is on disk"
_BARE, _DELETE = "save of a bare prefix, to host memory", "delete"


def chunks(rig: Rig) -> Iterator[Row]:
    """The difference between a long session and a short one, over that of their chunks."""
    sizes = rig.sizes
    further = sizes.long_chunks - sizes.short_chunks
    with (
        rig.serve((3 + sizes.repeats) * sizes.long_chunks * _CHUNK_BYTES) as (daemon, meter),
        daemon.client() as client,
    ):
        cache = client.cache(PAGE)
        pair = [
            Worker(cache, n * PAGE.chunk_tokens) for n in (sizes.long_chunks, sizes.short_chunks)
        ]
        # The first round warms up.
        _, *rounds = ([_life(it, meter) for it in pair] for _ in range(2 + sizes.repeats))
        declined = daemon.counters()["declined_chunks.disk"]
        require(not declined, f"the disk tier declined {declined} chunks, which flatters it")
    slopes = {
        path: _median([long[path].since(short[path]).per(further) for long, short in rounds])
        for path in (_RESTORE, _BARE, _SAVE, _WRITTEN, _DELETE)
    }
    delete = slopes.pop(_DELETE)
    for path, cpu in slopes.items():
        note = (
            f"loop {cpu.loop_seconds * 1e6:.1f} µs, index {cpu.children_seconds * 1e6:.1f} µs; "
            f"{sizes.long_chunks:,} against {sizes.short_chunks} chunks "
            f"of {format_size(_CHUNK_BYTES)}"
        )
        detail = {"cpu": cpu._asdict()}
        if path == _WRITTEN:
            note += f"; a delete then takes {delete.seconds * 1e6:.1f} µs"
            detail["delete_cpu"] = delete._asdict()
        what = f"daemon CPU per further chunk of a {path}"
        yield Row(what, cpu.seconds, "at most", 6e-6, "seconds", note, detail)


def _life(worker: Worker, meter: Meter) -> dict[str, Cpu]:
    context = worker.fresh()
    kv = worker.kv(context)
    began = meter.when_idle()
    worker.save(context, kv)
    saved, written = meter.read(), meter.when_flushed()

    for _ in range(_RESTORES):
        worker.restore(context, "host")
    restored = meter.read()
    worker.cache.delete(context.session_id)
    deleted, bare = meter.when_flushed(), worker.fresh()
    stored = worker.cache.save(None, bare.tokens, worker.kv(bare)).stored
    saved_bare = meter.read()
    require(stored == len(bare.tokens), f"a save stored {stored} tokens")
    meter.when_flushed()
    return {
        _BARE: saved_bare.since(deleted),
        _SAVE: saved.since(began),
        _WRITTEN: written.since(began),
        _RESTORE: restored.since(written).per(_RESTORES),
        _DELETE: deleted.since(restored),
    }


def _median(samples: Sequence[Cpu]) -> Cpu:
    return Cpu(*map(statistics.median, zip(*samples, strict=True)))


def media(rig: Rig) -> Iterator[Row]:
    """Two conversations of one length, of which each turn brings one new item."""
    sizes, turns = rig.sizes, 1 + rig.sizes.repeats
    first_tokens = -(-sizes.media_items // TURN_TOKENS) * TURN_TOKENS
    tokens = first_tokens + turns * TURN_TOKENS
    cpu, wall = Series(), Series()
    with rig.serve(2 * tokens * block_bytes(PAGE)) as (daemon, meter), daemon.client() as client:
        pair = [
            _MediaConversation(Worker(client.cache(PAGE), tokens), first_tokens, items)
            for items in (sizes.media_items - turns, 0)
        ]
        meter.when_flushed()
        for turn in range(turns):
            used, took = [], []
            for conversation in pair:
                began = meter.read()
                took.append(conversation.turn(sizes.restored_tokens))
                used.append(meter.read().since(began).seconds)
            if turn:
                cpu.add(*used)
                wall.add(*took)
    what = f"a turn with {sizes.media_items:,} media items / with new ones alone"
    yield time_row(f"daemon CPU of {what}", "with those alone", cpu, 2.0)
    yield time_row(f"time of {what}", "with those alone", wall, 2.0)


class _MediaConversation:
    def __init__(self, worker: Worker, tokens: int, items: int) -> None:
        self._worker = worker
        self._context: Context = worker.fresh(tokens)
        self._media = [self._item(at) for at in range(items)]
        self._save()

    def turn(self, restored_tokens: int) -> float:
        """As an engine does that has all but the last tokens, it names the whole prompt twice."""
        worker, (session_id, tokens) = self._worker, self._context
        start, into = len(tokens) - restored_tokens, worker.poisoned(self._context)
        for ours, theirs in zip(worker.kv(self._context), into, strict=True):
            for source, target in zip(ours, theirs, strict=True):
                target[:, :start] = source[:, :start]
        got, span = timed(
            lambda: worker.cache.restore(session_id, into, tokens, start=start, media=self._media)
        )
        require(got.loaded == restored_tokens, f"a restore loaded {got.loaded} tokens")
        worker.check(self._context, got)
        self._media.append(self._item(len(tokens)))
        tokens.extend(worker.fresh_tokens(TURN_TOKENS))
        return span.seconds + self._save()

    def _save(self) -> float:
        cache, (session_id, tokens) = self._worker.cache, self._context
        kv = self._worker.kv(self._context)
        saved, span = timed(lambda: cache.save(session_id, tokens, kv, media=self._media))
        require(saved.stored == len(tokens), f"a save stored {saved.stored} tokens")
        return span.seconds

    @staticmethod
    def _item(start: int) -> tuple[int, int, bytes]:
        return start, start + 1, start.to_bytes(32, "little")


def memory(rig: Rig) -> Iterator[Row]:
    """The slope over the later half of the readings, by when as many are deleted as saved."""
    sizes = rig.sizes
    each = max(
        sizes.repeats * sizes.sessions_per_repeat // _MEMORY_READINGS // sizes.conversations, 1
    )
    sessions, readings = [], []
    stored_bytes = sizes.conversations * KEPT_SMALL * 2 * TURN_TOKENS * block_bytes(sizes.spec)
    with rig.serve(stored_bytes) as (daemon, meter), rig.engines(daemon) as engines:
        for number in range(1, _MEMORY_READINGS + 1):
            call_all(engines, "churn", each)
            meter.when_flushed()
            sessions.append(number * each * sizes.conversations)
            readings.append(daemon.anonymous_bytes())
    half = _MEMORY_READINGS // 2 - 1
    slope = statistics.linear_regression(sessions[half:], readings[half:]).slope
    note = (
        f"{format_size(readings[half])} after {sessions[half]:,} sessions, "
        f"{format_size(readings[-1])} after {sessions[-1]:,}"
    )
    detail = {"sessions": sessions, "anonymous_bytes": readings}
    what = "growth of RssAnon per session that is saved and deleted"
    yield Row(what, max(slope, 0.0), "at most", 50, "bytes", note, detail)
