"""Numbers the blocks of prompts, so that a number stands for the whole prefix up to it."""

import re
from collections.abc import Sequence
from itertools import count, islice
from typing import Any

DEFAULT_BLOCK_TOKENS = 512
_MAX_DERIVED_BLOCKS = 2**28


class BlockNumbers:
    """An id may name a whole prefix, as Mooncake's do, or only its block's content, as Bailian's
    do. Each is chained to those before it, which changes nothing for the first kind."""

    def __init__(self) -> None:
        self._first: dict[int | str, int] = {}
        """An id's block after the prefix that it first had. Most have no other."""
        self._others: dict[tuple[int, int | str], int] = {}
        self._parents: list[int] = []

    def of(self, cell: Any) -> list[int]:
        blocks, parent = [], -1
        for name in _ids(cell):
            block = self._first.setdefault(name, new := len(self._parents))
            if block != new and self._parents[block] != parent:
                block = self._others.setdefault((parent, name), new)
            if block == new:
                self._parents.append(parent)
            blocks.append(parent := block)
        return blocks


def _ids(cell: Any) -> list[int | str]:
    if isinstance(cell, str):
        if "..." in cell:
            raise ValueError("hash_ids is cut short with '...'; save the whole list")
        return re.findall(r"[^\s,;|\[\]'\"]+", cell)
    if isinstance(cell, list) and float in map(type, cell):
        # A data frame writes 7 as 7.0. From 2**53 on, it may have merged distinct ids.
        cell = [
            int(it) if type(it) is float and abs(it) < 2**53 and not it % 1 else it for it in cell
        ]
    if not isinstance(cell, list) or not set(map(type, cell)) <= {int, str}:
        raise ValueError("hash_ids must be a list of integers or strings")
    return cell


def fitting_block_tokens(lengths: Sequence[int], blocks: Sequence[Sequence[int]]) -> int:
    """The power of two that gives every prompt its number of ids, with or without a short last
    block. Where none does, or several do, it is the default."""
    pairs = set(zip(lengths, map(len, blocks), strict=True))
    fitting = [
        size
        for size in (2**power for power in range(17))
        if all(tokens // size <= ids <= -(-tokens // size) for tokens, ids in pairs)
    ]
    return fitting[0] if len(fitting) == 1 else DEFAULT_BLOCK_TOKENS


def session_blocks(lengths: Sequence[int], sessions: Sequence[str], size: int) -> list[list[int]]:
    """For requests in time order. A prompt extends its session's last, unless it is shorter."""
    if sum(lengths) // size > _MAX_DERIVED_BLOCKS:
        raise ValueError(
            f"its prompts have more than {_MAX_DERIVED_BLOCKS} blocks, which is the limit; "
            "raise --block-tokens"
        )
    numbers, last, found = count(), dict[str, tuple[int, list[int]]](), []
    for tokens, session in zip(lengths, sessions, strict=True):
        before, blocks = last.get(session, (0, []))
        kept = blocks if tokens >= before else []
        found.append(kept + list(islice(numbers, tokens // size - len(kept))))
        if session:
            last[session] = tokens, found[-1]
    return found
