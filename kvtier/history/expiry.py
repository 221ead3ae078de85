"""When the KV of each session with a `kv_ttl` of its own is due to go."""

from sortedcontainers import SortedList

Name = tuple[str, str]
"""A tenant and a session id."""


class Expiry:
    def __init__(self) -> None:
        self._due_at: dict[Name, float] = {}
        self._in_order = SortedList()

    def __len__(self) -> int:
        return len(self._due_at)

    def __contains__(self, name: Name) -> bool:
        return name in self._due_at

    def set(self, name: Name, used_at: float, ttl_seconds: float) -> None:
        """A `ttl_seconds` of 0 means never."""
        if (before := self._due_at.pop(name, None)) is not None:
            self._in_order.remove((before, name))
        if ttl_seconds:
            self._due_at[name] = used_at + ttl_seconds
            self._in_order.add((used_at + ttl_seconds, name))

    def pop_due(self, now: float) -> Name | None:
        if not self._in_order or self._in_order[0][0] > now:
            return None
        name: Name = self._in_order.pop(0)[1]
        del self._due_at[name]
        return name
