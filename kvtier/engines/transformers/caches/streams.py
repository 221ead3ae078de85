"""Stores an indexer's keys, or compressed KV, as a run of tokens.

An entry that sums up a group of tokens is spread over the tokens of the *next* group, so that each
token's bytes depend on no later token. A snapshot carries the last entries, which that leaves out.
"""

import torch
from torch.nn.functional import pad

from kvtier.engines.transformers.caches.layout import Run, Stream, TensorShape


def run_of(stream: Stream) -> Run:
    return Run(1, -(-stream.dim // stream.group_tokens), stream.dtype)


def carried_shape(stream: Stream) -> TensorShape:
    return TensorShape((1, 2, stream.dim), stream.dtype)


def carried(stream: Stream, entries: torch.Tensor, tokens: int) -> torch.Tensor:
    """The entries of the last whole group and of the one in progress, or zeros."""
    whole = tokens // stream.group_tokens
    last = entries[:, max(whole - 1, 0) : whole + 1]
    before = 0 if whole else 1
    return pad(last, (0, 0, before, 2 - before - last.shape[1]))


def to_run(stream: Stream, entries: torch.Tensor, tokens: int) -> torch.Tensor:
    group, width = stream.group_tokens, run_of(stream).dim
    if group == 1:
        return entries[:, None, :tokens]
    delayed = pad(entries, (0, group * width - stream.dim, 1, 0))
    return delayed.reshape(1, 1, -1, width)[:, :, :tokens]


def from_run(
    stream: Stream, run: torch.Tensor, tokens: int, last: torch.Tensor | None
) -> torch.Tensor:
    """`last` is what `carried` gave, for a stream of groups."""
    if last is None:
        return run[:, 0, :tokens]
    group, whole = stream.group_tokens, tokens // stream.group_tokens
    delayed = run[:, 0, : whole * group].reshape(1, whole, group * run.shape[3])
    entries = torch.cat([delayed[:, :, : stream.dim], last], dim=1)
    return entries[:, 1 : 1 + -(-tokens // group)]
