"""vLLM's block pool and its manager, with one group of layers and no prefix cache."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace

from kvtier_bench.errors import require
from kvtier_bench.server.vllm.standins import BLOCK_TOKENS


@dataclass(eq=False, slots=True)
class Block:
    block_id: int
    ref_cnt: int = 0


class BlockPool:
    def __init__(self, count: int) -> None:
        self.blocks = list(map(Block, range(count)))
        self.null_block = self.blocks[0]
        self._free = deque(self.blocks[1:])

    def take(self, count: int) -> list[Block]:
        require(count <= len(self._free), "the connector holds on to the engine's blocks")
        self.touch(taken := [self._free.popleft() for _ in range(count)])
        return taken

    def touch(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.ref_cnt += 1

    def free_blocks(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.ref_cnt -= 1
            if not block.ref_cnt:
                self._free.append(block)


class BlockManager:
    def __init__(self, blocks: int) -> None:
        self.block_pool = BlockPool(blocks)
        self._tables: dict[str, list[Block]] = {}

    def allocate(self, request_id: str, tokens: int) -> list[int]:
        self._tables[request_id] = self.block_pool.take(-(-tokens // BLOCK_TOKENS))
        return self.get_block_ids(request_id)[0]

    def release(self, request_id: str) -> None:
        self.block_pool.free_blocks(self._tables.pop(request_id))

    def get_block_ids(self, request_id: str) -> tuple[list[int]]:
        return ([block.block_id for block in self._tables[request_id]],)

    def get_blocks(self, request_id: str) -> SimpleNamespace:
        return SimpleNamespace(
            blocks=(self._tables[request_id],),
            get_block_ids=lambda: self.get_block_ids(request_id),
        )
