"""The books of a pool's pages, for one thread. Each call serves many chunks."""

from collections.abc import Callable, Sequence
from typing import Self

PAGE_BYTES: int

class PageRef:
    """Keeps the pages of some chunks from being reused, until their last reference is released."""

    @property
    def chunks(self) -> int: ...
    @property
    def runs(self) -> list[tuple[int, int]]:
        """Offsets and sizes. Laid end to end, they are exactly the chunks' bytes."""

    def share(self) -> Self:
        """Another reference to the same pages."""

    def select(self, places: Sequence[int], /) -> PageRef:
        """Another reference, to some of the chunks."""

    @staticmethod
    def join(parts: list[PageRef], /) -> PageRef:
        """Another reference, to the chunks of all these."""

    def cut(self, pool: memoryview, /) -> list[list[memoryview]]:
        """Each chunk's part of the pool's memory."""

    def encode_slots(
        self, start: int, tokens: int, first: int, end: int, tier: str, on_gpu: bool, /
    ) -> bytes:
        """A `Window` with a slot for each chunk. They have `tokens` each, from `start` on."""

    def release(self) -> None:
        """Harmless if repeated."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...

class PageAllocator:
    def __init__(
        self,
        size_bytes: int,
        on_release: Callable[[], None] | None = None,
        parts: Sequence[tuple[int, int]] = (),
    ) -> None:
        """`parts` are the pool's ranges in order, each a NUMA node and its bytes in whole pages."""

    @property
    def capacity_bytes(self) -> int: ...
    @property
    def free_bytes(self) -> int: ...
    @property
    def free_bytes_by_node(self) -> dict[int, int]: ...
    def allocate(
        self, size_bytes: int, nodes: Sequence[int] = (), count: int = 1
    ) -> PageRef | None:
        """Pages for as many of `count` chunks as fit, each in an equal stripe for each node.

        A stripe lies on its node as far as that has free pages.
        """

class PageTable:
    """The pages of each stored chunk, by its key. It has a reference of its own to them."""

    def __init__(self, allocator: PageAllocator, /) -> None: ...
    def __len__(self) -> int: ...
    def put(self, keys: list[bytes], pages: PageRef, /) -> None:
        """A key that is here keeps the pages that it has."""

    def pin(self, keys: list[bytes], /) -> PageRef | None:
        """The pages of the leading keys that are here."""

    def count_idle(self, keys: list[bytes], /) -> int:
        """How many of the last keys are here, and have no other reference."""

    def delete(self, keys: list[bytes], /) -> None: ...
    def keys_from(self, first_byte: int, /) -> list[bytes]: ...
