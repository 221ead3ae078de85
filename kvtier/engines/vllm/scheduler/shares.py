"""Decides which ranks share chunks, from what the workers have said of their KV."""

from collections import defaultdict
from collections.abc import Sequence

from kvtier import ModelSpec
from kvtier.client.connectors.ranks import Share
from kvtier.client.connectors.serving import Reached
from kvtier.core.stripes import striped
from kvtier.engines.vllm.log import log
from kvtier.engines.vllm.messages import Assignment, HandshakeMetadata


def warn_if_apart(own: Reached | None, workers: Sequence[HandshakeMetadata]) -> None:
    """The scheduler asks its `own` daemon for the KV of all ranks."""
    daemons = set(filter(None, [own, *(worker.reached for worker in workers)]))
    if len(daemons) > 1 and not all(daemon.has_bucket for daemon in daemons):
        apart = {worker.machine for worker in workers if worker.reached not in (own, None)}
        log.error(
            "this engine's processes reach %d different kvtier daemons, which share no bucket, so "
            "it will load no KV. Give its ranks on %s the scheduler's daemon as their address, or "
            "make the daemons a fleet",
            *(len(daemons), ", ".join(sorted(apart))),
        )


def assign(workers: Sequence[HandshakeMetadata]) -> dict[int, Assignment]:
    """By worker. The ranks of a machine go together, unless they reach different daemons."""
    if are_apart := len(workers) > 1 and any(worker.has_gpu_tier for worker in workers):
        log.info("kvtier keeps each rank's KV apart, since a chunk lies in one GPU's pool")
    teams: defaultdict[object, list[HandshakeMetadata]] = defaultdict(list)
    is_known = all(worker.reached for worker in workers)
    for worker in workers:
        place = worker.machine, is_known and worker.reached
        teams[worker.number if are_apart else place].append(worker)
    assignments = {}
    written: set[tuple[ModelSpec, int]] = set()
    for team in teams.values():
        engine = team[0].number
        for worker in team:
            shares = {part: _share(team, part, shard) for part, shard in worker.specs.items()}
            # Of the ranks that hold the same stripes, as all do under MLA, the first saves them.
            stripes = {(share.spec, share.stripe) for share in shares.values()}
            assignments[worker.number] = Assignment(engine, shares, not stripes <= written)
            written |= stripes
    return assignments


def _share(team: list[HandshakeMetadata], part: int, shard: ModelSpec) -> Share:
    readers = [worker for worker in team if part in worker.specs]
    # Ranks that hold the same KV have the same spec.
    nodes = {worker.specs[part]: worker.numa_node for worker in reversed(readers)}
    shards = sorted(nodes, key=lambda one: one.rank)
    known = tuple(node for one in shards if (node := nodes[one]) is not None)
    numa_nodes = known if len(known) == len(shards) else ()
    return Share(striped(shards), shard, shards.index(shard), len(readers), numa_nodes)
