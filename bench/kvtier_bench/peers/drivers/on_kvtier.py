"""kvtier, through its public API. Like the other stores it is given no history to keep."""

import kvtier

from .pool import Context, Pool, Table
from .rounds import SAVE, Store, serve

_TIMEOUT_SECONDS = 600.0


class Kvtier(Store):
    def __init__(self, pool: Pool, address: str) -> None:
        self._pool, work = pool, pool.work
        geometry = work.layers, work.kv_heads, work.head_dim, "bfloat16"
        spec = kvtier.ModelSpec(
            "peers", *geometry, block_tokens=work.block_tokens, layout=work.layout
        )
        self._client = kvtier.Client(address, timeout=_TIMEOUT_SECONDS)
        self._cache = self._client.cache(spec)

    def before(self, path: str, context: Context) -> None:
        """Token lists and block tables are the engine's work."""
        table, count = context.source if path == SAVE else context.target, self._pool.work.prompts
        self._prompts = list(zip(_cut(context.tokens, count), _cut(table, count), strict=True))

    def save(self, context: Context) -> int:
        save = self._cache.save
        return sum(save(None, ids, self._paged(table)).stored for ids, table in self._prompts)

    def restore(self, context: Context) -> int:
        restore = self._cache.restore
        return sum(restore(None, self._paged(table), ids).loaded for ids, table in self._prompts)

    def close(self) -> None:
        self._client.close()

    def _paged(self, table: Table) -> kvtier.Paged:
        work = self._pool.work
        tokens = len(table) * work.block_tokens
        return kvtier.Paged(self._pool.layers, table, block_axis=work.block_axis, tokens=tokens)


def _cut(items: list[int], count: int) -> list[list[int]]:
    step = len(items) // count
    return [items[at : at + step] for at in range(0, len(items), step)]


if __name__ == "__main__":
    serve(Kvtier)
