"""kvtier beside other stores, on the same work.

All arms stay up, and take turns in an order that rotates and reverses. The interval is the sign
test's, and a target passes or misses only if its whole interval does.

Each store has a worker process with the same seeded block pool, and room for two contexts in
memory. A round saves a new context from shuffled blocks, restores it into poisoned ones, lookup
included, and compares every byte outside the timing. A layer's tensor is `split`, [2, blocks, 16,
heads, dim], which LMCache copies without a transpose; or `fused`, [blocks, heads, 16, 2 * dim], as
vLLM has it on a CPU; or `whole`, with each chunk in one stretch, so that Mooncake moves 32 MiB at a
time. kvtier's saves evict as they go, while the others are emptied outside the timing.
"""

from kvtier_bench.peers.command import app

__all__ = ["app"]
