"""Tells a slow read which keys changed while it waited, so that it can pass over a late answer."""

import contextlib
from collections.abc import Collection, Iterator


class KeyWatch:
    def __init__(self) -> None:
        self._sets: dict[int, set[bytes]] = {}

    def note(self, keys: Collection[bytes]) -> None:
        for noted in self._sets.values():
            noted.update(keys)

    @contextlib.contextmanager
    def watching(self) -> Iterator[set[bytes]]:
        """Gives a set that grows by each key that is noted inside the block."""
        noted: set[bytes] = set()
        self._sets[id(noted)] = noted
        try:
            yield noted
        finally:
            del self._sets[id(noted)]
