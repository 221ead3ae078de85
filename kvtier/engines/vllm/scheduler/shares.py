"""Decides which ranks share chunks, from what the workers have said of their KV."""

from collections import defaultdict
from collections.abc import Sequence

from kvtier import ModelSpec
from kvtier.client.connectors.ranks import Share
from kvtier.core.stripes import striped
from kvtier.engines.vllm.log import log
from kvtier.engines.vllm.messages import Assignment, HandshakeMetadata


def assign(workers: Sequence[HandshakeMetadata]) -> dict[int, Assignment]:
    """By worker. The ranks of a machine go together, since another may use another daemon."""
    if are_apart := len(workers) > 1 and any(worker.has_gpu_tier for worker in workers):
        log.info("kvtier keeps each rank's KV apart, since a chunk lies in one GPU's pool")
    teams: defaultdict[object, list[HandshakeMetadata]] = defaultdict(list)
    for worker in workers:
        teams[worker.number if are_apart else worker.machine].append(worker)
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
