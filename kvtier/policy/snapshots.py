"""Where snapshots of recurrent state earn their bytes. Positions count tokens."""

import math
from collections.abc import Container, Sequence
from itertools import pairwise

from kvtier.policy.costs.model import Costs

PROMPT_MARGIN_TOKENS = 16
"""A template's generation prompt, such as `<think>`, is often gone from the next turn's history."""
# A snapshot at an interval may never be used, so it may cost only an eighth of the prefill.
_INTERVAL_PAYBACKS = 8


def payback_tokens(costs: Costs, namespace: bytes, size_bytes: int) -> int:
    """How many tokens take as long to compute as a snapshot takes to be written and read back.

    Latency is left out: the write is in the background, and the read goes with others.
    """
    links = costs.link("disk", "write"), costs.link("disk")
    seconds = sum(size_bytes / link.bytes_per_second for link in links)
    return math.ceil(seconds / max(costs.prefill(namespace).seconds(0, 1), 1e-9))


def interval_tokens(payback: int, chunk_tokens: int) -> int:
    """A power of two of chunks, so that workers whose timings differ still choose alike."""
    chunks = _INTERVAL_PAYBACKS * max(payback, chunk_tokens) // chunk_tokens
    return chunk_tokens << (chunks - 1).bit_length()


def thin(positions: Sequence[int], payback: int, spared: Container[int] = ()) -> list[int]:
    """Those of a conversation's snapshots, in order, that it should keep.

    The last two stay, for the next turn and for another try at this one. Another goes if the gap
    that it leaves is below `payback`, or is no longer than all that follows the gap. So an edit
    costs at most twice the prefill that it must, and their number grows with the logarithm.
    """
    kept: list[int] = []
    for position, following in pairwise(positions[:-1]):
        gap = following - (kept[-1] if kept else 0)
        if position in spared or gap > max(payback, positions[-1] - following):
            kept.append(position)
    return [*kept, *positions[-2:]]


def wanted_positions(
    hit: int, branch: int, prompt_end: int, payback: int, chunk_tokens: int
) -> list[int]:
    """Where to take snapshots while computing from `hit` to `prompt_end`, which is the last.

    `branch` is where the prompt leaves those that are stored.
    """
    if prompt_end <= hit:
        return []
    step = interval_tokens(payback, chunk_tokens)
    marks = {prompt_end, *range(hit - hit % step + step, prompt_end - payback, step)}
    if hit + payback <= branch < prompt_end:
        marks.add(branch)
    # The turn's end will follow the prompt's, so that stands for both of the last two.
    kept = thin([hit, *sorted(marks), prompt_end], payback, (hit, branch))
    return kept[1:-1]
