"""What a lease holds for one run of chunks."""

import copy
from collections.abc import Callable

from kvtier.cache.tenants.lease_shares import LeaseShares
from kvtier.memory.pages import PageRef, whole_pages
from kvtier.transfer.base import Piece


class Grant:
    """One run of a lease: its share of the connection's cap, and then its pages."""

    def __init__(
        self, piece: Piece, give_back: Callable[[int], None], on_gpu: bool = False
    ) -> None:
        self.piece = piece
        self.on_gpu = on_gpu
        self.tier = ""
        """Where restored chunks came from."""
        self.pages: PageRef | None = None
        self._chunk_bytes = whole_pages(piece.chunks[0].info.size_bytes)
        self.size_bytes = self._chunk_bytes * len(piece.chunks)
        self._give_back = give_back
        self._share: tuple[LeaseShares, str] | None = None

    def take_share(self, shares: LeaseShares, tenant: str) -> "Grant | None":
        """The grant, cut to what the tenant's share could be charged for."""
        if not (count := shares.take(tenant, self._chunk_bytes, len(self.piece.chunks))):
            return None
        self._keep(count)
        self._share = shares, tenant
        return self

    def hold(self, pages: PageRef | None) -> bool:
        """Take over the pages, and give up the chunks that they are too few for."""
        self.pages = pages
        self._keep(pages.chunks if pages else 0)
        return pages is not None

    def split_off(self, count: int) -> "Grant":
        """A grant of its own for the first chunks, which are not all. This one keeps the rest."""
        pages, rest, head = self.pages, self.piece.after(count), copy.copy(self)
        assert pages is not None and rest is not None
        with pages:
            head.pages = pages.select(range(count))
            self.pages = pages.select(range(count, pages.chunks))
        head.piece, head.size_bytes = self.piece.head(count), count * self._chunk_bytes
        self.piece, self.size_bytes = rest, self.size_bytes - head.size_bytes
        return head

    def release(self) -> None:
        """Harmless if repeated."""
        if self.pages is not None:
            self.pages.release()
        self._keep(0)

    def _keep(self, count: int) -> None:
        if (spare_bytes := self.size_bytes - count * self._chunk_bytes) > 0:
            self.size_bytes -= spare_bytes
            self._give_back(spare_bytes)
            if self._share is not None:
                self._share[0].give_back(self._share[1], spare_bytes)
            if count:
                self.piece = self.piece.head(count)
