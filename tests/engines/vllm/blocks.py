"""A block pool with vLLM's rules: references, a null block, a prefix cache, windows that slide."""

from dataclasses import dataclass
from types import SimpleNamespace

from tests.engines.vllm.configs import is_recurrent


@dataclass(eq=False)
class Block:
    block_id: int
    ref_cnt: int = 0
    content: object = None


def first_needed(spec, computed):
    if is_recurrent(spec):
        return max(computed - 1, 0)
    if size := getattr(spec, "attention_chunk_size", 0):
        return computed // size * size
    return max(computed - getattr(spec, "sliding_window", 10**9) + 1, 0)


class Pool:
    def __init__(self, count, poison):
        self.blocks = [Block(number) for number in range(count)]
        self.null_block, *self.free = self.blocks
        self._poison = poison

    def get_num_free_blocks(self):
        return len(self.free)

    def take(self):
        block = self.free.pop(0)
        block.ref_cnt, block.content = 1, None
        self._poison(block.block_id)
        return block

    def get_new_blocks(self, count):
        return [self.take() for _ in range(count)]

    def touch(self, blocks):
        for block in blocks:
            assert block is not self.null_block
            if not block.ref_cnt:
                self.free.remove(block)
            block.ref_cnt += 1

    def free_blocks(self, blocks):
        for block in blocks:
            if block is not self.null_block:
                block.ref_cnt -= 1
                assert block.ref_cnt >= 0
                # What is not cached is reused first, so that a copy that runs late meets poison.
                if not block.ref_cnt:
                    self.free.insert(len(self.free) if block.content else 0, block)


class Manager:
    def __init__(self, specs, pool):
        self.block_pool = pool
        self.tables = {}
        self._specs = specs

    def get_block_ids(self, request_id):
        return tuple([block.block_id for block in table] for table in self.tables[request_id])

    def get_blocks(self, request_id):
        return SimpleNamespace(blocks=self.tables[request_id])

    def cached(self, request):
        """The local hit, for a model with one group."""
        size, found = self._specs[0].block_size, []
        by_content = {block.content: block for block in self.block_pool.blocks}
        for end in range(size, request.num_tokens, size):
            if (block := by_content.get(request.states[end - 1])) is None:
                break
            found.append(block)
        return found

    def cache(self, request):
        size = self._specs[0].block_size
        for at in range(request.num_computed_tokens // size):
            self.tables[request.request_id][0][at].content = request.states[(at + 1) * size - 1]

    def slide(self, request_id, computed):
        for spec, table in zip(self._specs, self.tables.get(request_id, ()), strict=False):
            gone = first_needed(spec, computed) // spec.block_size
            self.block_pool.free_blocks(reversed(table[:gone]))
            table[:gone] = [self.block_pool.null_block] * gone

    def allocate(self, request_id, computed, end, cached=()):
        pool = self.block_pool
        self.slide(request_id, computed)
        tables = self.tables.get(request_id) or [
            list(cached) or [pool.null_block] * (first_needed(spec, computed) // spec.block_size)
            for spec in self._specs
        ]
        lacking = [
            -(-end // spec.block_size) - len(table)
            for spec, table in zip(self._specs, tables, strict=True)
        ]
        # A recurrent layer has no block for a state that no step ends with.
        needed = [
            min(count, 1) if is_recurrent(spec) else count
            for spec, count in zip(self._specs, lacking, strict=True)
        ]
        if sum(needed) + sum(not block.ref_cnt for block in cached) > len(pool.free):
            return False
        pool.touch(cached)
        for table, count, real in zip(tables, lacking, needed, strict=True):
            table += [pool.null_block] * (count - real) + pool.get_new_blocks(real)
        self.tables[request_id] = tables
        return True

    def free(self, request):
        for table in self.tables.pop(request.request_id, ()):
            self.block_pool.free_blocks(reversed(table))

    def reset(self):
        pool = self.block_pool
        if len(pool.free) < len(pool.blocks) - 1:
            return False
        for block in pool.blocks:
            block.content = None
        return True
