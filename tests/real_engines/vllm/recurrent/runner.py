"""What vLLM's model runners do with recurrent state, for the scripted model of overlapped.py.

A block's first slot is the state proper, of which each draft gets a copy in a block of its own.
The next slots are the convolution's inputs, where one block has a window for each draft.
"""

GARBAGE = -1


class RecurrentGroup:
    def __init__(self, spec, memory, hash_tokens):
        self.spec, self.memory, self.hash_tokens = spec, memory, hash_tokens
        self.places = {}
        """By request, the column of its state and how many drafts were last accepted."""

    def run(self, name, is_fresh, table, values, start, count, drafts, accepted):
        """`values[n]` is the right state after n + 1 tokens."""
        size, memory, sure = self.spec.block_size, self.memory, start + count - drafts
        column, bias = ((start - 1) // size, 0) if is_fresh else self.places[name]
        current = (start + count - 1) // size
        if start and column != current:
            self._move(table, column, current, bias)
            bias = 0
        if start:
            found = memory[table[current + bias], 0], memory[table[current], 1 + bias]
            assert found == (values[start - 1],) * 2, f"wrong state of {name} at {start}"
        memory[table[current]] = GARBAGE
        for draft in range(drafts + 1):
            value = values[sure + draft - 1] if draft <= accepted else GARBAGE
            memory[table[current + draft], 0] = memory[table[current], 1 + draft] = value
        if self.spec.num_prefill_checkpoint_blocks and not drafts:
            self._checkpoint(table, values, start, count)
        # A block that is whole gets the state at its end, for vLLM's prefix cache.
        if (edge := (sure + accepted) // size * size) >= sure:
            self._move(table, current, edge // size - 1, edge - sure)
            accepted = 0 if current == edge // size - 1 else accepted
        self.places[name] = current, accepted

    def _move(self, table, source, target, bias):
        memory = self.memory
        state, inputs = memory[table[source + bias], 0], memory[table[source], 1 + bias :].copy()
        memory[table[target], 0], memory[table[target], 1 : 1 + len(inputs)] = state, inputs

    def _checkpoint(self, table, values, start, count):
        # Only earlier releases have it.
        from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints

        (offset,), (column,) = compute_mamba_prefill_checkpoints(
            [start + count],
            [count],
            hash_block_size=self.hash_tokens,
            mamba_block_size=self.spec.block_size,
            checkpoint_alignment=self.spec.prefill_checkpoint_alignment,
            drop_eagle_block=False,
            cache_hit_alignment_tokens=self.hash_tokens,
        )
        if offset:
            self.memory[table[column], :2] = values[start + offset - 1]
