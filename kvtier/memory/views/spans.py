"""Pages in host memory that an engine describes by address."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier._native import Layout, Shape
from kvtier.core.errors import InvalidArgument
from kvtier.memory.views.view import View

_MAX_BLOCKS = 2**32


class Spans(NamedTuple):
    """Each page is the same few stretches of memory, laid end to end."""

    addresses: Sequence[Sequence[int]]
    """For each page, the address of each stretch."""
    sizes: Sequence[int]
    """The bytes of each stretch."""
    owner: object
    """Keeps the memory alive."""


def views_of_spans(spans: Spans, page_tokens: int, start: int, *, writable: bool) -> list[View]:
    """Views with the first page at the token position `start`. Nothing before it may be copied.

    Each holds the pages from where the one before it ends. Pages of one pool take a single view.
    """
    addresses = np.array(spans.addresses, np.int64).reshape(len(spans.addresses), len(spans.sizes))
    if writable:
        order = np.argsort(addresses, axis=None)
        ends = (addresses + np.array(spans.sizes)).ravel()[order]
        if (ends[:-1] > addresses.ravel()[order][1:]).any():
            raise InvalidArgument("the pages to restore into overlap")
    return [
        View(blocks * page_tokens, None, writable, layout, [spans.owner], set())
        for layout, blocks in _layouts(addresses, spans.sizes, page_tokens, start // page_tokens)
    ]


def _layouts(
    addresses: NDArray[np.int64], sizes: Sequence[int], page_tokens: int, skipped: int
) -> Iterator[tuple[Layout, int]]:
    """A layout knows pools of equal blocks, so each stretch's addresses are taken for one."""
    lowest = addresses.min(axis=0)
    steps = np.maximum(np.gcd.reduce(addresses - lowest, axis=0), 1)
    ids = (addresses - lowest) // steps
    if ids.max() >= _MAX_BLOCKS:
        # Tensors of their own can lie terabytes apart.
        half = len(addresses) // 2
        yield from _layouts(addresses[:half], sizes, page_tokens, skipped)
        yield from _layouts(addresses[half:], sizes, page_tokens, skipped + half)
        return
    tables: dict[tuple[int, ...], int] = {}
    parts = []
    for address, step, size, table in zip(
        lowest.tolist(), steps.tolist(), sizes, ids.T.tolist(), strict=True
    ):
        shape = Shape(1, max(table) + 1, size, 1, 0, step, 1)
        parts.append((0, address, tables.setdefault(tuple(table), len(tables)), shape))
    blocks = skipped + len(addresses)
    yield Layout(parts, [(0,) * skipped + table for table in tables], blocks, page_tokens), blocks
