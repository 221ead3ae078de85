"""Made-up traces, to check that a policy is not tuned to the public ones."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, count

from kvtier.planning.inputs.trace import TraceRequest

BLOCK_TOKENS = 256

_Turn = tuple[float, list[int]]


def synthetic_trace(shape: str, requests: int, seed: int = 0) -> list[TraceRequest]:
    """`shape` is one of `SHAPES`. About one request arrives each second."""
    turns = sorted(SHAPES[shape](random.Random(seed), count(), requests))[:requests]
    return [TraceRequest(at, len(blocks) * BLOCK_TOKENS, blocks) for at, blocks in turns]


def coarsened(requests: Sequence[TraceRequest], factor: int) -> list[TraceRequest]:
    """The same requests in whole blocks that are `factor` times as long."""
    return [request._replace(blocks=request.blocks[factor - 1 :: factor]) for request in requests]


def _new(ids: Iterator[int], blocks: int) -> list[int]:
    return [next(ids) for _ in range(blocks)]


def _sessions(
    gap: Callable[[random.Random, float], float], stay: float, prompts: int = 3
) -> Callable[[random.Random, Iterator[int], int], Iterator[_Turn]]:
    """Conversations. `gap` is given how far through the trace the conversation starts."""

    def turns(rng: random.Random, ids: Iterator[int], requests: int) -> Iterator[_Turn]:
        heads = [_new(ids, 2) for _ in range(prompts)] or [[]]
        for _ in range(int(requests * (1 - stay) * 1.5)):
            at = rng.uniform(0, requests * 1.5)
            progress, blocks = at / requests, rng.choice(heads) + _new(ids, rng.randint(1, 12))
            yield at, blocks
            while rng.random() < stay:
                at, blocks = at + gap(rng, progress), blocks + _new(ids, rng.randint(0, 2))
                yield at, blocks

    return turns


def _documents(rng: random.Random, ids: Iterator[int], requests: int) -> Iterator[_Turn]:
    """Questions on documents, whose popularity follows Zipf's law."""
    documents = [_new(ids, rng.randint(2, 16)) for _ in range(requests // 4)]
    weights = list(accumulate(rank**-0.9 for rank in range(1, len(documents) + 1)))
    for at, document in enumerate(rng.choices(documents, cum_weights=weights, k=requests)):
        yield at + rng.random(), document + _new(ids, rng.randint(0, 2))


def _recency(rng: random.Random, ids: Iterator[int], requests: int) -> Iterator[_Turn]:
    """The more recent a prompt, the likelier it is sent again: no policy can expect to beat LRU."""
    stack: list[list[int]] = []
    for at in range(requests):
        depth = int(rng.expovariate(1 / 60))
        is_new = depth >= len(stack) or rng.random() < 0.3
        stack.append(_new(ids, rng.randint(2, 10)) if is_new else stack.pop(-1 - depth))
        yield at, stack[-1]


def _trees(rng: random.Random, ids: Iterator[int], requests: int) -> Iterator[_Turn]:
    """Searches that branch from any earlier point of themselves."""
    for _ in range(requests // 8):
        at, paths = rng.uniform(0, requests), [_new(ids, rng.randint(2, 8))]
        for _ in range(rng.randint(1, 15)):
            paths.append(rng.choice(paths) + _new(ids, rng.randint(1, 3)))
            at += rng.expovariate(1 / 25)
            yield at, paths[-1]


SHAPES = {
    "memoryless": _sessions(lambda rng, _: rng.expovariate(1 / 60), 0.75),
    "heavy-tailed": _sessions(lambda rng, _: rng.lognormvariate(3, 1.8), 0.8, prompts=0),
    "periodic": _sessions(lambda rng, _: rng.gauss(150, 5), 0.8),
    "shifting": _sessions(lambda rng, done: rng.expovariate(1 / (10, 120)[done > 0.5]), 0.75),
    "documents": _documents,
    "recency": _recency,
    "trees": _trees,
}
