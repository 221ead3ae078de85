"""Remote transfers of small objects, alone and in batches. An object is a chunk.

A round is the median of up to 25 saves and restores, since the first calls after another store's
turn find every thread asleep. For 32 prompts Mooncake makes one batch call, and kvtier 32 calls.
"""

from kvtier.core.units import format_size
from kvtier_bench.peers.drivers.pool import CHUNK_TOKENS, WHOLE, Work

_BATCH_OBJECTS = 32
# Each with its objects, and the prompts that they make up. Mooncake makes one call for any.
BATCHES = {
    "one": (1, 1),
    "prompt": (_BATCH_OBJECTS, 1),
    "prompts": (_BATCH_OBJECTS, _BATCH_OBJECTS),
}
_LAYERS, _KV_HEADS = 2, 2
OBJECT_STEP_BYTES = Work(WHOLE, _LAYERS, _KV_HEADS, 1, CHUNK_TOKENS).size_bytes
# A round has many samples, since the first calls after another store's turn find all asleep.
_ROUND_BYTES = 8 * 2**20
_LEAST_SAMPLES, _MOST_SAMPLES = 3, 25


def work(batch: str, object_bytes: int) -> Work:
    objects, prompts = BATCHES[batch]
    samples = min(max(_ROUND_BYTES // (objects * object_bytes), _LEAST_SAMPLES), _MOST_SAMPLES)
    head_dim = object_bytes // OBJECT_STEP_BYTES
    return Work(WHOLE, _LAYERS, _KV_HEADS, head_dim, objects * CHUNK_TOKENS, prompts, samples)


def describe(batch: str, object_bytes: int) -> str:
    objects, prompts = BATCHES[batch]
    text = f"{objects} x {format_size(object_bytes)}"
    if objects == 1:
        return text
    return f"{text} of one prompt" if prompts == 1 else f"{text} of {prompts} prompts"
