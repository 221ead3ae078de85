"""A mapping by chunk key that is never rebuilt all at once."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from itertools import chain
from typing import TypeVar

_Value = TypeVar("_Value")


class Sharded(MutableMapping[bytes, _Value]):
    """A dict for each first byte of a key, and keys are hashes.

    One dict moves all its entries when it grows, and now and then as entries come and go. With a
    million of them, that would stop the daemon for a tenth of a second or more.

    Iteration is in no order, and may go on while the mapping changes. It gives each entry that is
    there throughout once, and may give one that has just gone.
    """

    def __init__(self) -> None:
        self.shards: defaultdict[bytes, dict[bytes, _Value]] = defaultdict(dict)
        """By `key[:1]`, for loops that a call per key would slow."""

    def __getitem__(self, key: bytes) -> _Value:
        return self.shards[key[:1]][key]

    def __setitem__(self, key: bytes, value: _Value) -> None:
        self.shards[key[:1]][key] = value

    def __delitem__(self, key: bytes) -> None:
        del self.shards[key[:1]][key]

    def take(self, key: bytes) -> _Value | None:
        """As `pop`, which takes three calls."""
        return self.shards[key[:1]].pop(key, None)

    def __len__(self) -> int:
        return sum(map(len, self.shards.values()))

    def __iter__(self) -> Iterator[bytes]:
        return chain.from_iterable(map(list, list(self.shards.values())))

    def each_value(self) -> Iterator[_Value]:
        return chain.from_iterable(list(shard.values()) for shard in list(self.shards.values()))

    def clear(self) -> None:
        self.shards.clear()
