"""Formats saves as lines of a trace, which tells which prefixes are equal and nothing more."""

import json
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from kvtier.policy.eviction.base import Use
from kvtier.policy.index import Chunk


def trace_line(chain: Sequence[Chunk], use: Use, chunk_tokens: int, seed: int) -> str:
    """One line, with its newline.

    `seed` is 64 random bits that stay the same for one trace and are not written down. Without
    it, whoever can guess a prompt could compute its chunks' keys and find them in the trace.
    """
    row = {
        "version": 1,
        "timestamp": round(use.now * 1000),
        "input_length": use.tokens,
        "output_length": use.output_tokens,
        "stop": use.stop,
        "expected_return_seconds": use.expected_return_seconds,
        "priority": None if use.priority == 1 else use.priority,
        "block_tokens": chunk_tokens,
        # 53 bits, which any JSON reader holds exactly.
        "hash_ids": [xxh3_64_intdigest(chunk.info.key, seed) >> 11 for chunk in chain],
    }
    known = {name: value for name, value in row.items() if value is not None}
    return json.dumps(known, separators=(",", ":")) + "\n"
