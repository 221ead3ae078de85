"""What each kind of request asks of S3 and the directory, and what that costs the directory."""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import kvtier
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.secret import Secret
from kvtier.remote.fleet.url import parse_url
from kvtier_bench.errors import require
from kvtier_bench.fleet.rig import Rig
from kvtier_bench.geometries import TINY
from kvtier_bench.s3_relay import Relay
from kvtier_bench.worker import Context, Worker

_MESSAGE_TOKENS, _REPLY_TOKENS = 100, 300
_TURNS = 4
_TIERS = {"host_memory": "256MiB", "disk_size": 0}
_IDLE_SECONDS = 10.0
_HINTS_PER_SESSION = 2500
_CALLS_PER_SESSION = 100
_BATCH = 50


def _kind(method: str, path: str) -> str:
    for part, name in (("/sessions/", "history"), ("/kv/v1/chunks/", "kv")):
        if part in path and "?" not in path:
            return f"s3_{name}_{method.lower()}"
    return "s3_other"


def _commands(rig: Rig) -> int:
    """Without those that open a connection, and this benchmark's own."""
    stats = rig.info("commandstats").items()
    return sum(
        s["calls"] for name, s in stats if not name.startswith(("cmdstat_info", "cmdstat_client"))
    )


def _count(rig: Rig, relay: Relay, name: str, work: Callable[[], float]) -> dict[str, Any]:
    """`work` returns what to divide by."""
    rig.progress(f"load: {name}")
    relay.requests.clear()
    before = _commands(rig)
    units = work()
    counts = Counter(_kind(*request) for request in relay.requests)
    counts["directory_commands"] = _commands(rig) - before
    return {"case": name} | {key: counts[key] / units for key in sorted(counts)}


def per_request(rig: Rig, tokens: int, sessions: int) -> list[dict[str, Any]]:
    """Counts per session. The nodes' periodic work is off, and is counted on its own."""
    with contextlib.ExitStack() as cleanup:
        relay = cleanup.enter_context(contextlib.closing(Relay(rig.endpoint)))
        settings = {**_TIERS, "s3_endpoint": relay.endpoint}
        with rig.nodes(1, **settings):
            time.sleep(_IDLE_SECONDS / 5)
            rows = [_count(rig, relay, "an idle node, per second", _idle)]
        nodes = cleanup.enter_context(rig.nodes(2, **settings, s3_poll="1h", node_timeout="1h"))
        clients = [cleanup.enter_context(node.client()) for node in nodes]
        here, there = (client.cache(TINY) for client in clients)
        worker = Worker(here, tokens + _TURNS * (_MESSAGE_TOKENS + _REPLY_TOKENS))
        contexts = [worker.fresh(tokens) for _ in range(sessions)]

        def each(request: Callable[[Context], object]) -> float:
            for context in contexts:
                request(context)
            while any(node.status().tiers["s3"].pending_writes for node in nodes):
                time.sleep(0.05)
            return sessions

        def turn(
            cache: kvtier.Cache, source: str, is_given: bool = True
        ) -> Callable[[Context], None]:
            def request(context: Context) -> None:
                worker.cache = cache
                context.tokens.extend(worker.fresh_tokens(_MESSAGE_TOKENS))
                into = worker.poisoned(context)
                got = cache.restore(context.session_id, into, context.tokens if is_given else None)
                require(max(got.by_tier, default="") == source, f"a turn loaded {got.by_tier}")
                worker.check(context, got)
                context.tokens.extend(worker.fresh_tokens(_REPLY_TOKENS))
                worker.save(context)

            return request

        requests: dict[str, Callable[[Context], object]] = {
            "the first turn": turn(here, ""),
            "a turn on the same node": turn(here, "host"),
            "the same, restoring the stored history": turn(here, "host", is_given=False),
            "a turn on another node": turn(there, "peer"),
            "locate": lambda context: clients[0].locate(context.session_id),
            "locate, for a new session": lambda context: clients[0].locate("new"),
            "delete": lambda context: here.delete(context.session_id),
        }
        for name, request in requests.items():
            rows.append(_count(rig, relay, name, partial(each, request)))
    return rows


def _idle() -> float:
    time.sleep(_IDLE_SECONDS)
    return _IDLE_SECONDS


def of_directory(rig: Rig, sessions: int) -> list[dict[str, Any]]:
    """The server's own memory and processor time, under a node's calls with made-up keys."""
    rig.progress("the directory's memory and processor time")
    return asyncio.run(
        _of_directory(rig, sessions * _HINTS_PER_SESSION, sessions * _CALLS_PER_SESSION)
    )


async def _of_directory(rig: Rig, hints: int, calls: int) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []

    @contextlib.contextmanager
    def measuring(name: str, count: int, with_memory: bool = False) -> Iterator[None]:
        before = rig.info("cpu") | rig.info("memory")
        yield
        after = rig.info("cpu") | rig.info("memory")
        seconds = sum(after[key] - before[key] for key in ("used_cpu_sys", "used_cpu_user"))
        rows.append({"case": name, "cpu_microseconds": 1e6 * seconds / count})
        if with_memory:
            rows[-1]["memory_bytes"] = (after["used_memory"] - before["used_memory"]) / count

    directory, (first, second) = Directory(parse_url(rig.url)), (os.urandom(8).hex() for _ in "12")
    directory.secret = Secret(os.urandom(32))
    await directory.beat(first, b"", 60.0)
    batches = [[os.urandom(32) for _ in range(_BATCH)] for _ in range(-(-hints // _BATCH))]
    with measuring("a session's hint from each of two nodes, in batches", hints, with_memory=True):
        for batch in batches:
            for node in (first, second):
                await directory.announce(node, dict.fromkeys(batch, time.time()), ())
    with measuring("a prefix's hint, in batches", hints, with_memory=True):
        for batch in batches:
            await directory.announce(first, {}, batch)
    keys = batches[0]
    with measuring("a session's hint, alone", calls):
        for at in range(calls):
            await directory.announce(first, {keys[at % _BATCH]: time.time()}, ())
    with measuring("a search, for a session and 5 prefixes", calls):
        for at in range(calls):
            await directory.holders(keys[at % _BATCH], keys[:5])
    with measuring("a heartbeat", calls):
        for _ in range(calls):
            await directory.beat(first, bytes(200), 60.0)
    await directory.close()
    return rows
