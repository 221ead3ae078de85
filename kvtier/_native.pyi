"""The extension built from native/. A wrong descriptor raises ValueError, and nothing is copied."""

from collections.abc import Sequence

from kvtier.core.chunks import Slot

def pack_ids(ids: list[object] | tuple[object, ...], /) -> bytes | None:
    """Little-endian uint32s, or None unless every id is a plain int that fits one."""

def pack_media(
    media: object, tokens: int, max_hash_bytes: int, block_items: int, /
) -> list[bytes] | None:
    """The blocks of a `PackedMedia`, or None unless all items are plain, valid and in order."""

def count_same(media: list[object], groups: tuple[tuple[object, ...], ...], /) -> int:
    """How many of the groups the list starts with, as the very same objects."""

def has_avx2() -> bool: ...
def policy_nodes() -> list[int]:
    """The NUMA nodes that the calling thread's memory policy names."""

def address_of(array: object, /) -> int:
    """The address of the first element of anything with the buffer protocol."""

class Shape:
    """A tensor seen as [heads, blocks, row], with strides in bytes."""

    def __init__(
        self,
        heads: int,
        blocks: int,
        row_bytes: int,
        item_bytes: int,
        head_stride: int,
        block_stride: int,
        item_stride: int,
    ) -> None: ...
    @property
    def blocks(self) -> int: ...
    @property
    def row_bytes(self) -> int: ...

class Layout:
    def __init__(
        self,
        parts: Sequence[tuple[int, int, int, Shape]],
        tables: Sequence[Sequence[int]],
        blocks: int,
        block_tokens: int,
    ) -> None:
        """A part is (layer, address, index of its table, shape). The caller keeps it alive."""

    @property
    def layers(self) -> int: ...
    @property
    def block_tokens(self) -> int: ...
    def find_overlap(self) -> tuple[int, int] | None:
        """Two parts that share a byte, or the same part twice if it overlaps itself."""

    def block_bytes(self, first_layer: int, end_layer: int, /) -> int:
        """The bytes of one block in these layers."""

    def check_slots(self, slots: Sequence[Slot], pool_bytes: int, /) -> None: ...

def copy(
    layout: Layout,
    pool: memoryview,
    slots: Sequence[Slot],
    first_layer: int,
    end_layer: int,
    *,
    to_pool: bool,
    threads: int,
    stream: bool,
    portable: bool,
    cpus: Sequence[int] = (),
) -> None:
    """With `cpus`, the caller and the other threads run there while they copy."""

KERNEL_SOURCE: str
PIECE_BYTES: int

def cut_direct(
    layout: Layout,
    slots: Sequence[Slot],
    pool_address: int,
    pool_bytes: int,
    first_layer: int,
    end_layer: int,
    /,
) -> bytes:
    """The pieces that the kernel copies, for a pool on its own device. See native/piece.h."""

def cut_staged(
    layout: Layout,
    slices: Sequence[tuple[Slot, int, int]],
    staging_address: int,
    staging_bytes: int,
    first_layer: int,
    end_layer: int,
    /,
) -> bytes:
    """The same for the bytes `low..high` of each (slot, low, high), staged end to end."""

class Mapping:
    """A shared mapping of a file, which a forked child does not inherit."""

    def __init__(self, fd: int, size_bytes: int) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def take_huge_pages(self, offset_bytes: int, size_bytes: int, /) -> int: ...
    def refuse_huge_pages(self) -> None: ...
    def prefer_node(self, offset_bytes: int, size_bytes: int, node: int, /) -> None: ...
    def bytes_off_node(self, offset_bytes: int, size_bytes: int, node: int, /) -> int: ...
    def populate(self, offset_bytes: int, size_bytes: int, /) -> None: ...
