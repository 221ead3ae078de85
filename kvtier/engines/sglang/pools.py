"""One of SGLang's host pools, and where the bytes of its pages lie."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvtier import InvalidArgument
from kvtier.client.connectors.pages import Spans

_UNSUPPORTED = (AttributeError, NotImplementedError, ValueError)


def _size_bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _flatten(items: Sequence[Any]) -> list[int]:
    """A pool with scales lists several stretches for each of its objects."""
    return [one for item in items for one in (item if isinstance(item, list | tuple) else (item,))]


class HiCachePool:
    """A page is stored as the pool's flat page if that can be had, and else as its stretches."""

    def __init__(self, name: str, host: Any, *, is_zero_copy: bool) -> None:
        self.name, self.host = str(name), host
        kind = type(host).__name__
        if hasattr(host, "owned_storage_pages"):
            raise InvalidArgument(
                f"kvtier can't store the pages of {kind}; start without --enable-kv-cache-sharding"
            )
        self._slots: int = getattr(host, "storage_page_span", None) or host.page_size
        self.is_logical = getattr(host, "size_per_token", None) == 0
        """It only hands out slots, as DeepSeek V4's main pool does. Other pools have the bytes."""
        self.is_state = self.name == "mamba"
        stretches = self._probe_stretches() if is_zero_copy and not self.is_logical else None
        self._columns: list[int] | None = None
        """The order in which a page's stretches are stored. None where pages are staged."""
        self._sizes: list[int] = []
        self.order = "flat"
        if stretches is None:
            self.page_bytes = 0 if self.is_logical else self._probe_flat_bytes()
        else:
            addresses, self._sizes = stretches
            self.page_bytes = sum(self._sizes)
            self._columns = sorted(range(len(addresses)), key=addresses.__getitem__)
            if not self._is_flat_by_address(addresses):
                self._columns, self.order = list(range(len(addresses))), f"{self._sizes}"
        if not self.page_bytes and not self.is_logical:
            raise InvalidArgument(
                f"kvtier can't store the {self.name!r} pool of this model, since {kind} "
                + ("has no pages of its own" if is_zero_copy else "has no flat pages")
                + ("" if is_zero_copy else '; add "interface_v1": 1 to the extra config')
            )

    def state_tensors(self) -> list[torch.Tensor]:
        """One slot of each buffer of a pool of recurrent state."""
        return [buffer[0] for buffer in self.host.get_hybrid_pool_buffer() if buffer.numel()]

    def read(self, indices: torch.Tensor, pages: int) -> Spans:
        """The pages at these slots, to save."""
        starts = self._starts(indices, pages)
        if self._columns is not None:
            return self._in_place(indices, pages, self._columns)
        return self.flat([self.host.get_data_page(start, flat=True) for start in starts])

    def fill(self, indices: torch.Tensor, pages: int, restore: Callable[[Spans], int]) -> int:
        """Have `restore` write the pages at these slots. Returns how many it did."""
        starts = self._starts(indices, pages)
        if self._columns is not None:
            return restore(self._in_place(indices, pages, self._columns))
        staged = [self.host.get_dummy_flat_data_page() for _ in starts]
        count = restore(self.flat(staged))
        for start, page in zip(starts[:count], staged, strict=False):
            self.host.set_from_flat_data_page(start, page)
        return count

    def flat(self, pages: Sequence[torch.Tensor]) -> Spans:
        """Flat pages in tensors of their own."""
        if self.order != "flat":
            raise InvalidArgument(f"{type(self.host).__name__} has no flat pages to store")
        for page in pages:
            if not page.is_cpu or not page.is_contiguous() or _size_bytes(page) != self.page_bytes:
                raise InvalidArgument(
                    f"a page must be {self.page_bytes} contiguous bytes of host memory"
                )
        return Spans([[page.data_ptr()] for page in pages], [self.page_bytes], pages)

    def _starts(self, indices: torch.Tensor, pages: int) -> list[int]:
        if indices.shape != (pages * self._slots,):
            raise InvalidArgument(
                f"got {list(indices.shape)} slots for {pages} pages of {self._slots} each"
            )
        starts: list[int] = indices[:: self._slots].tolist()
        # The pool turns any number into an address, and a copy there would corrupt the process.
        size = getattr(self.host, "logical_size", None) or self.host.size
        if any(start % self._slots or not 0 <= start <= size - self._slots for start in starts):
            raise InvalidArgument(f"a slot is not at the start of a page within the {size} slots")
        return starts

    def _in_place(self, indices: torch.Tensor, pages: int, columns: list[int]) -> Spans:
        addresses, sizes = map(_flatten, self.host.get_page_buffer_meta(indices))
        if sizes != self._sizes * pages or len(addresses) != len(sizes):
            raise InvalidArgument(f"the pages of {type(self.host).__name__} differ in shape")
        width = len(columns)
        rows = [
            [addresses[at + column] for column in columns] for at in range(0, len(sizes), width)
        ]
        return Spans(rows, [self._sizes[column] for column in columns], self.host)

    def _probe_stretches(self) -> tuple[list[int], list[int]] | None:
        try:
            meta = self.host.get_page_buffer_meta(torch.arange(self._slots))
        except _UNSUPPORTED:
            return None
        if meta is None or not all(sizes := _flatten(meta[1])):
            return None
        return _flatten(meta[0]), sizes

    def _probe_flat_bytes(self) -> int:
        try:
            return _size_bytes(self.host.get_dummy_flat_data_page())
        except _UNSUPPORTED:
            return 0

    def _is_flat_by_address(self, addresses: list[int]) -> bool:
        """Whether the flat page is the stretches in order of address, so both calls can share."""
        try:
            page = self.host.get_data_page(0, flat=False)
        except _UNSUPPORTED:
            return False
        axes = [axis for axis in zip(page.stride(), page.shape, strict=True) if axis[1] > 1]
        extent = 1
        for stride, size in reversed(axes):
            if stride < extent:
                return False
            extent += stride * (size - 1)
        end = max(map(sum, zip(addresses, self._sizes, strict=True)))
        ours = (min(addresses), end - min(addresses), self.page_bytes)
        return ours == (page.data_ptr(), extent * page.element_size(), _size_bytes(page))
