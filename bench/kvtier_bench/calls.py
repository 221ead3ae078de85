"""Calls that move little or no KV: a lookup, and one more turn of a conversation.

A lookup of stored tokens follows an empty health check on a kept gRPC channel to the same daemon.
It goes on the worker's own socket, so it can be the faster one. An append passes the whole history
as a Python list, and a long and a short session take turns.
"""

from pathlib import Path

import grpc

from kvtier.wire.address import parse_address
from kvtier_bench.daemon import launch
from kvtier_bench.errors import require
from kvtier_bench.geometries import TINY
from kvtier_bench.stats import Series, timed
from kvtier_bench.worker import Context, Worker

TURN_TOKENS = 100
_TIERS = {"host_memory": "256MiB", "disk_size": "512MiB"}
_WARM_UP_CALLS = 50
# Few, since each turn lengthens the short history, which would flatter the ratio.
_TURNS = 5


def lookup(folder: Path, tokens: int, samples: int) -> Series:
    """A lookup with no session id, against a health check with no message objects or deadline."""
    series = Series()
    with (
        launch(folder, **_TIERS) as daemon,
        daemon.client() as client,
        grpc.insecure_channel(parse_address(daemon.address).target) as channel,
    ):
        worker = Worker(client.cache(TINY), tokens)
        context = worker.fresh()
        worker.save(context)
        daemon.flush()
        check: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        for sample in range(-_WARM_UP_CALLS, samples):
            _, empty = timed(lambda: check(b""))
            found, span = timed(lambda: worker.cache.lookup(context.tokens))
            require(found == tokens, f"a lookup found {found} of {tokens} stored tokens")
            if sample >= 0:
                series.add(span.seconds, empty.seconds)
    return series


def append(folder: Path, long_tokens: int, short_tokens: int, samples: int) -> Series:
    """Turns of a long conversation, against those of a short one. Each pair has a few turns."""
    series = Series()
    with launch(folder, **_TIERS) as daemon, daemon.client() as client:
        cache = client.cache(TINY)
        workers = [Worker(cache, n + _TURNS * TURN_TOKENS) for n in (long_tokens, short_tokens)]
        while len(series.seconds) < samples:
            pairs = [(w, w.fresh(w.tokens - _TURNS * TURN_TOKENS)) for w in workers]
            for worker, context in pairs:
                worker.save(context)
            daemon.flush()
            for _ in range(min(_TURNS, samples - len(series.seconds))):
                series.add(*(_turn(worker, context) for worker, context in pairs))
            for worker, context in pairs:
                worker.restore(context, "host")
                cache.delete(context.session_id)
    return series


def _turn(worker: Worker, context: Context) -> float:
    context.tokens.extend(worker.fresh_tokens(TURN_TOKENS))
    return worker.save(context).seconds
