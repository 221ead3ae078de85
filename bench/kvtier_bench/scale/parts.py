"""What is measured. Each part starts a daemon on a copy of the filled store."""

import contextlib
import http.client
import random
import signal
import statistics
import time
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kvtier.core.units import format_size
from kvtier.tiers.disk.drive import Quota
from kvtier.tiers.disk.record import BLOCK_BYTES
from kvtier.tiers.disk.tier import MIN_SIZE_BYTES
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier.wire.v1 import capacity_pb2
from kvtier_bench import files
from kvtier_bench.daemon import TIMEOUT_SECONDS, Daemon
from kvtier_bench.disk import timed_verify
from kvtier_bench.errors import require
from kvtier_bench.limits import DIRECT_READ, disk_limits
from kvtier_bench.scale import crowd, population
from kvtier_bench.scale.population import SESSION_CHUNKS, SESSION_TOKENS
from kvtier_bench.scale.rig import Rig, Timed, require_full
from kvtier_bench.stats import Series, timed
from kvtier_bench.targets import Row, speed_row, time_row
from kvtier_bench.worker import Context, Worker

_RESTARTS = (
    ("SIGTERM", signal.SIGTERM, False),
    ("SIGKILL", signal.SIGKILL, False),
    ("SIGKILL, cold page cache", signal.SIGKILL, True),
)
# Parts take turns on these two copies, in an order in which none spoils the next.
_EXACT, _GROWING = "exact", "growing"
_LARGEST_PAGE = 10_000
_POLL_SECONDS = 0.05
_PRESSING_CLIENTS = 8


def _restart(rig: Rig) -> Iterator[Row]:
    """From the signal to the end of a restore that hits. Writes are pending at the signal."""
    sizes, data_dir = rig.sizes, rig.copy(_GROWING)
    with contextlib.ExitStack() as running:
        one = running.enter_context(rig.serve(data_dir))
        require_full(one.daemon, sizes.sessions)
        for name, number, is_cold in _RESTARTS:
            with one.daemon.client() as client:
                worker = population.worker(client)
                for _ in range(sizes.samples):
                    worker.save(worker.fresh())
            _, stopping = timed(partial(one.end, number))
            running.close()
            if is_cold:
                files.make_cold(data_dir, allowed_bytes=0)
            began_at = time.monotonic()
            one = running.enter_context(rig.serve(data_dir))
            with one.daemon.client() as client:
                old = population.context(random.randrange(sizes.sessions))
                population.worker(client).restore(old, "disk")
            start_seconds = time.monotonic() - began_at
            detail = {"stop_seconds": stopping.seconds, "start_seconds": start_seconds}
            note = f"{stopping.seconds:.1f} s to stop, {start_seconds:.1f} s to start"
            what = f"serving after {name}"
            yield Row(what, sum(detail.values()), "at most", 3.0, "seconds", note, detail)
        yield _memory(one.daemon, "after a restart")


def _memory(daemon: Daemon, when: str) -> Row:
    detail = {"anonymous_bytes": daemon.anonymous_bytes(), "chunks": daemon.status().chunks}
    size_bytes, chunks = detail.values()
    note = f"{format_size(size_bytes)} in all, with {chunks:,} chunks"
    what = f"RssAnon per chunk, {when}"
    return Row(what, size_bytes / chunks, "at most", 1024, "bytes", note, detail)


def _calls(rig: Rig) -> Iterator[Row]:
    """Each call on the large store, and right beside it on one of a hundredth the size."""
    series = {name: Series() for name in ("lookup", "restore from disk", "restore from host")}
    with contextlib.ExitStack() as cleanup:
        sides = []
        for name, sessions in ((_EXACT, rig.sizes.sessions), ("small", rig.sizes.sessions // 100)):
            one = cleanup.enter_context(rig.serve(rig.copy(name, sessions)))
            require_full(one.daemon, sessions)
            worker = population.worker(cleanup.enter_context(one.daemon.client()))
            numbers = random.sample(range(sessions), rig.sizes.samples)
            sides.append(map(partial(_time_calls, worker), map(population.context, numbers)))
        for large, small in zip(*sides, strict=True):
            for pairs, ours, theirs in zip(series.values(), large, small, strict=True):
                pairs.add(ours, theirs)
    for name, pairs in series.items():
        yield time_row(f"{name} / in a hundredth of the store", "there", pairs, 1.5)


def _time_calls(worker: Worker, context: Context) -> tuple[float, float, float]:
    found, span = timed(lambda: worker.cache.lookup(context.tokens))
    require(found == SESSION_TOKENS, f"a lookup found {found} of {SESSION_TOKENS} stored tokens")
    return (
        span.seconds,
        worker.restore(context, "disk").seconds,
        worker.restore(context, "host").seconds,
    )


def _clients(rig: Rig) -> Iterator[Row]:
    sizes = rig.sizes
    rates: dict[int, list[float]] = {2: [], sizes.clients: []}
    with (
        rig.serve(rig.copy(_GROWING)) as one,
        crowd.gather(one.daemon.address, sizes.clients, sizes.sessions, must_hit=True) as clients,
    ):

        def take_turns() -> None:
            for _ in range(sizes.rounds):
                for count, found in rates.items():
                    one.daemon.flush()
                    found.append(clients.turns_per_second(count, sizes.round_seconds))

        stall = one.stall(f"{sizes.clients} clients", take_turns)
    few, many = rates.values()
    ratio = statistics.median(ours / theirs for ours, theirs in zip(many, few, strict=True))
    note = f"{statistics.median(many):.0f} and {statistics.median(few):.0f} turns a second"
    what = f"throughput of {sizes.clients} clients / of 2"
    yield Row(what, ratio, "at least", 0.8, "ratio", note, {"few": few, "many": many})
    yield stall


def _admin(rig: Rig) -> Iterator[Row]:
    sessions, config = rig.sizes.sessions, rig.scratch / "kvtier.toml"
    config.write_text("")
    with rig.serve(rig.copy(_EXACT), config=config) as one:
        daemon = one.daemon

        def define_plans() -> None:
            config.write_text('default_plan = "all"\nplans.all.quotas.disk = "1TB"')
            daemon.call(capacity_pb2.ReloadRequest(), capacity_pb2.ReloadResponse)
            request = capacity_pb2.ListTenantsRequest()
            (tenant,) = daemon.call(request, capacity_pb2.ListTenantsResponse).tenants
            charged, held = tenant.used_bytes["disk"], daemon.status().tiers["disk"].used_bytes
            require(charged == held, f"the only tenant is charged {charged} of {held} bytes")

        def read_all(request: Any, response: Any, field: str) -> None:
            count = 0
            while True:
                page = daemon.call(request, response)
                count += len(getattr(page, field))
                if not page.next_page_token:
                    break
                request.page_token = page.next_page_token
            require(count == sessions, f"the pages had {count} of {sessions} {field}")

        listing = pb.ListSessionsRequest(page_size=_LARGEST_PAGE), pb.ListSessionsResponse
        export = pb.ExportHistoriesRequest(), pb.ExportHistoriesResponse
        yield one.stall("status, metrics, page, explain", partial(_look, one, rig.sizes.samples))
        yield one.stall("listing sessions", partial(read_all, *listing, "sessions"))
        yield one.stall("export", partial(read_all, *export, "histories"))
        yield one.stall("a reload that defines plans", define_plans)


def _look(one: Timed, samples: int) -> None:
    for number in range(max(samples // 10, 1)):
        one.daemon.status()
        for path in ("/metrics", "/page.json"):
            with contextlib.closing(http.client.HTTPConnection(one.http)) as connection:
                connection.request("GET", path)
                reply = connection.getresponse()
                require(reply.status == 200 and bool(reply.read()), f"{path} gave {reply.status}")
        request = pb.ExplainSessionRequest(session=population.context(number).session_id)
        found = one.daemon.call(request, pb.ExplainSessionResponse)
        require(bool(found.kv), "a stored session has no KV to explain")


def _verify(rig: Rig) -> Iterator[Row]:
    chunks, series = rig.sizes.sessions * SESSION_CHUNKS, Series()
    size_bytes = chunks * population.CHUNK_BYTES
    with (
        rig.serve(rig.copy(_EXACT)) as one,
        disk_limits(rig.scratch, rig.sizes.limit_bytes, rig.progress) as limits,
    ):
        limit_seconds = limits.read()[DIRECT_READ] * size_bytes

        def verify() -> str:
            # What the index's process has mapped since the start stays in the page cache.
            files.drop_cached(one.daemon.disk_dir)
            before = one.daemon.drive_read_bytes()
            series.add(timed_verify(one.daemon, chunks).seconds, limit_seconds)
            return f"{format_size(one.daemon.drive_read_bytes() - before)} came from the drive"

        yield one.stall("verify", verify)
    what = f"verify of {chunks:,} chunks and their histories / {DIRECT_READ}"
    yield speed_row(what, series.throughput(size_bytes), 0.7)


def _pressure(rig: Rig) -> Iterator[Row]:
    """The disk tier is full at the start, and clients go on until the host tier is so too."""
    sizes = rig.sizes
    disk_size = _disk_size(sizes.sessions * SESSION_CHUNKS + 2)
    small = {"disk_size": disk_size, "host_memory": sizes.pressed_host_bytes}
    with rig.serve(rig.copy(_EXACT), **small) as one:
        daemon = one.daemon
        count = min(_PRESSING_CLIENTS, sizes.clients)
        with crowd.gather(daemon.address, count, sizes.sessions, must_hit=False) as clients:

            def press() -> str:
                while daemon.counters()["evicted_chunks.host"] < sizes.sessions // 10:
                    clients.turns_per_second(count, sizes.round_seconds)
                daemon.flush()
                left = daemon.counters()
                host, disk = left["evicted_chunks.host"], left["evicted_chunks.disk"]
                declined = left["declined_chunks.disk"]
                require(disk + declined > 0, "the disk tier was never full")
                return f"{host:,} chunks left host, {disk:,} left disk, which declined {declined:,}"

            yield one.stall("eviction and refits", press)
            yield _memory(daemon, "both tiers full")
            yield one.stall("flush", daemon.flush)
            clients.turns_per_second(count, sizes.round_seconds / 4)
        yield one.stall("shutdown", partial(one.end, signal.SIGTERM), probed=False)


def _disk_size(chunks: int) -> int:
    """The least setting at which the disk tier holds so many. Each takes a block."""
    sizes = range(MIN_SIZE_BYTES, 2**50, BLOCK_BYTES)
    return sizes[bisect_left(sizes, chunks * BLOCK_BYTES, key=lambda it: Quota(it).capacity_bytes)]


def _invalidate(rig: Rig) -> Iterator[Row]:
    with rig.serve(rig.copy(_EXACT)) as one:
        chunks = one.daemon.status().chunks

        def invalidate() -> str:
            request = pb.InvalidateRequest(model=population.SPEC.name)
            found, span = timed(lambda: one.daemon.call(request, pb.InvalidateResponse))
            require(found.chunks == chunks, f"invalidate dropped {found.chunks} of {chunks} chunks")
            with one.daemon.client() as client:
                worker = population.worker(client)
                worker.save(context := worker.fresh())
                _, move = timed(lambda: one.daemon.move(context.session_id, "disk"))
            one.daemon.flush()
            return (
                f"{chunks:,} chunks in {span.seconds:.1f} s; "
                f"a new write then took {move.seconds:.1f} s"
            )

        # The client that makes lookups meanwhile is told that its KV is gone.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            row = one.stall("invalidate", invalidate)
        yield row


def _expiry(rig: Rig) -> Iterator[Row]:
    """Everything has been idle for too long, and expires at once."""
    with rig.serve(rig.copy(_GROWING), kv_ttl=1, history_ttl=1) as one:

        def wait() -> None:
            given_up_at = time.monotonic() + TIMEOUT_SECONDS
            while (status := one.daemon.status()).chunks or status.history.sessions:
                require(time.monotonic() < given_up_at, "the store has not expired")
                time.sleep(_POLL_SECONDS)

        yield one.stall("kv_ttl and history_ttl", wait)


PARTS: dict[str, Callable[[Rig], Iterator[Row]]] = {
    "restart": _restart,
    "calls": _calls,
    "clients": _clients,
    "admin": _admin,
    "verify": _verify,
    "pressure": _pressure,
    "invalidate": _invalidate,
    "expiry": _expiry,
}
