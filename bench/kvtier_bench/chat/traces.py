"""Conversations from a trace, which has block ids but no text, and no conversation ids."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvtier.planning.inputs.trace import TraceRequest
from kvtier_bench.chat.conversations import Conversation, Passage, Turn


@dataclass(frozen=True)
class Replay:
    block_tokens: int = 512
    requests: int = 1000
    shrink: int = 1
    """Prompts and replies are this many times shorter."""
    speedup: float = 1.0


def from_trace(
    trace: Sequence[TraceRequest], replay: Replay, output_tokens: int, seed: int
) -> list[Conversation]:
    """Prompts share a prefix where their ids do. `output_tokens` is for requests that give none."""
    requests = trace[: replay.requests]

    def turn(request: TraceRequest) -> Turn:
        passages: list[Passage] = []
        left = request.input_tokens
        # A trace may leave out the last block, if that is not whole.
        for name in (*request.blocks, f"line {request.line}"):
            tokens = min(left, replay.block_tokens) if isinstance(name, int) else left
            if tokens or not passages:
                words = max(math.ceil(tokens / replay.shrink), 1)
                passages.append(Passage(f"{seed} {name}", words))
            left -= tokens
        output = output_tokens if request.output_tokens is None else request.output_tokens
        at_seconds = (request.at - requests[0].at) / replay.speedup
        return Turn(passages, max(math.ceil(output / replay.shrink), 1), at_seconds)

    return [
        Conversation(f"bench-{seed}-{number}", list(map(turn, group)), keeps_history=False)
        for number, group in enumerate(group_requests(requests))
    ]


def group_requests(requests: Sequence[TraceRequest]) -> list[list[TraceRequest]]:
    """A request continues the one that last sent its longest known prefix.

    That is unless the prefix is at most half of that request, or two conversations have sent it:
    then it is a shared opening, such as a system prompt.
    """
    groups: list[list[TraceRequest]] = []
    senders: dict[int, tuple[list[TraceRequest], TraceRequest]] = {}
    shared: set[int] = set()
    for request in requests:
        known = [block for block in request.blocks if block in senders]
        group = None
        if known and known[-1] not in shared:
            candidate, earlier = senders[known[-1]]
            if 2 * len(known) > len(earlier.blocks):
                group = candidate
        if group is None:
            groups.append(group := [])
            shared.update(known)
        group.append(request)
        senders.update(dict.fromkeys(request.blocks, (group, request)))
    return groups
