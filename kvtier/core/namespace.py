"""A namespace is the root of a tree of chunks whose bytes are interchangeable."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from kvtier.core.spec import ModelSpec, block_bytes, is_state, layer_groups

DEFAULT_TENANT = "default"


def hash_fields(fields: Iterable[tuple[str, str | int | bytes]]) -> bytes:
    """SHA-256 over named, typed, length-prefixed fields, so that no two lists collide."""
    digest = hashlib.sha256()
    for name, value in fields:
        if isinstance(value, int):
            kind, data = b"i", value.to_bytes(8, "little")
        elif isinstance(value, str):
            kind, data = b"s", value.encode()
        else:
            kind, data = b"b", value
        for part in (name.encode(), kind + data):
            digest.update(len(part).to_bytes(8, "little") + part)
    return digest.digest()


@dataclass(frozen=True)
class Namespace:
    tenant: str
    spec: ModelSpec
    epoch: int

    @cached_property
    def key(self) -> bytes:
        """The parent of each first chunk.

        Stored KV depends on it: a new field may enter only when it is not at its default.
        """
        spec = self.spec
        fields: list[tuple[str, str | int | bytes]] = [
            ("tenant", self.tenant),
            ("model", spec.name),
            ("revision", spec.revision),
            ("dtype", spec.dtype),
            ("layout", spec.layout),
            ("block_tokens", spec.block_tokens),
            ("chunk_tokens", spec.chunk_tokens),
            ("rank", spec.rank),
            ("ranks", spec.ranks),
            ("adapter", spec.adapter),
            ("salt", spec.salt),
            ("epoch", self.epoch),
        ]
        for group in layer_groups(spec):
            fields += [
                ("layers", group.layers),
                ("kv_heads", group.kv_heads),
                ("head_dim", group.head_dim),
                ("value_dim", group.value_dim or 0),
                ("block_bytes", group.block_bytes or 0),
            ]
        if spec.lossy:
            fields.append(("lossy", spec.lossy))
        fields += [("stripe", layers) for layers in spec.stripes]
        fields += [("state", f"{tensor.dtype}{list(tensor.shape)}") for tensor in spec.state]
        return hash_fields(fields)

    @cached_property
    def is_state(self) -> bool:
        return is_state(self.spec)

    @property
    def tokenizer(self) -> str:
        return self.spec.tokenizer or self.spec.name

    @cached_property
    def _block_bytes(self) -> int:
        return block_bytes(self.spec)

    def size_bytes(self, tokens: int) -> int:
        """The size of a chunk of `tokens` tokens, which are whole blocks. Snapshots have one."""
        if self.is_state:
            return self._block_bytes
        return tokens // self.spec.block_tokens * self._block_bytes
