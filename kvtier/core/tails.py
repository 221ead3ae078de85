"""The tail of a bare prefix: what follows its last whole chunk.

A session's history says which tokens its short last chunk holds. A bare prefix has no history, so
its tail is stored as a chain of small chunks, the tail blocks, each keyed by its parent and its
tokens like any other chunk. A prompt that extends the tail, or leaves it midway, thus finds its
part by key alone: in every tier, after a restart, and on other daemons.

Where the engine's blocks are smaller than those, one shorter chunk, the stub, holds the rest.
"""

from kvtier.core.prompt import Prompt
from kvtier.core.spec import ModelSpec

_MIN_TOKENS = 16
_MAX_BLOCKS = 32


def tail_block_tokens(spec: ModelSpec) -> int:
    """Stored tails depend on it: under another size they would miss."""
    tokens = max(_MIN_TOKENS, spec.chunk_tokens // _MAX_BLOCKS)
    return tokens + -tokens % spec.block_tokens


class Tail:
    """The keys that a tail would have within one chunk of a prompt. They are hashed on demand."""

    def __init__(self, prompt: Prompt, spec: ModelSpec, parent: bytes, start: int) -> None:
        """The chunk begins at `start`, and `parent` is the key before it."""
        self.start = start
        self.end = min(len(prompt), start + spec.chunk_tokens - spec.block_tokens)
        """No tail reaches further."""
        self.step = tail_block_tokens(spec)
        self._prompt = prompt
        self._block_tokens = spec.block_tokens
        self._keys = [parent]

    def blocks_before(self, position: int) -> int:
        return (min(position, self.end) - self.start) // self.step

    def keys(self, count: int) -> list[bytes]:
        """Of the first tail blocks, as far as the prompt has them."""
        keys, step = self._keys, self.step
        if (more := min(count, self.blocks_before(self.end)) + 1 - len(keys)) > 0:
            start = self.start + (len(keys) - 1) * step
            keys += self._prompt.chain_keys(keys[-1], start, step, more)
        return keys[1 : count + 1]

    def key_after(self, count: int) -> bytes:
        """The parent of whatever follows so many tail blocks."""
        self.keys(count)
        return self._keys[count]

    def stub_key(self, count: int, end: int) -> bytes:
        return self._prompt.key(self.key_after(count), self.start + count * self.step, end)

    def stubs(self, count: int) -> list[tuple[int, bytes]]:
        """The end and the key of each stub that could follow so many blocks, the longest first.

        A prompt never starts with one, which spares each sure miss their hashes.
        """
        start, block = self.start + count * self.step, self._block_tokens
        if not start or not (ends := range(start, min(start + self.step, self.end + 1), block)[1:]):
            return []
        keys = self._prompt.keys_ending(self.key_after(count), start, ends)
        return list(zip(ends, keys, strict=True))[::-1]

    def keys_at(self, position: int) -> list[bytes]:
        """If any of this chunk can be matched from `position` on, the daemon has one of these."""
        count = self.blocks_before(position)
        keys = self.keys(count + 1)
        stubs = [key for end, key in self.stubs(count) if end > position]
        return [*keys[:1], *keys[count:], *stubs]
