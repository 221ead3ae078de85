"""The part that asks what a conversation costs the daemon when it has no session id."""

from collections.abc import Iterator

from kvtier.core.spec import block_bytes
from kvtier_bench.errors import require
from kvtier_bench.server.meter import Meter
from kvtier_bench.server.rig import Rig
from kvtier_bench.stats import Series
from kvtier_bench.targets import Row, time_row
from kvtier_bench.worker import Context, Worker

# No multiple of a chunk or of a tail block, so that the turns leave tails of many lengths.
_ADDED_TOKENS = 300


def turns(rig: Rig) -> Iterator[Row]:
    """Each tail reaches the disk before the next turn outgrows it, as when people take turns."""
    sizes, cpu = rig.sizes, Series()
    tokens = sizes.first_tokens + sizes.turns * _ADDED_TOKENS
    stored_bytes = 2 * sizes.repeats * sizes.conversations * tokens * block_bytes(sizes.spec)
    with rig.serve(stored_bytes) as (daemon, meter), daemon.client() as client:
        worker = Worker(client.cache(sizes.spec), tokens)
        for _ in range(sizes.repeats):
            cpu.add(*(_converse(rig, worker, meter, is_bare=it) for it in (True, False)))
    yield time_row("daemon CPU per turn without a session id / with one", "with one", cpu, 1.2)


def _converse(rig: Rig, worker: Worker, meter: Meter, *, is_bare: bool) -> float:
    sizes, cache = rig.sizes, worker.cache
    contexts = [worker.fresh(sizes.first_tokens) for _ in range(sizes.conversations)]

    def save(context: Context) -> None:
        name, tokens = None if is_bare else context.session_id, context.tokens
        stored = cache.save(name, tokens, worker.kv(context)).stored
        require(stored == len(tokens), f"a save stored {stored} of {len(tokens)} tokens")

    for context in contexts:
        save(context)
    began = ended = meter.when_flushed()
    for _ in range(sizes.turns):
        for context in contexts:
            name, tokens = None if is_bare else context.session_id, context.tokens
            due = len(tokens)
            tokens.extend(worker.fresh_tokens(_ADDED_TOKENS))
            got = cache.restore(name, worker.poisoned(context), tokens)
            require(got.loaded == due, f"a restore loaded {got.loaded} of {due} tokens")
            worker.check(context, got)
            save(context)
        ended = meter.when_flushed()
    return ended.since(began).per(sizes.turns * sizes.conversations).seconds
