"""What this node knows of the others. It reads only the ones that it needs."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable

from google.protobuf.message import DecodeError

from kvtier.core.errors import Unavailable
from kvtier.remote.fleet.directory import Directory
from kvtier.wire.v1.nodes_pb2 import MemberRecord

FRESH_SECONDS = 1.0
"""How long another node's record is used before it is read again."""


class Members:
    def __init__(self, directory: Directory, node: str) -> None:
        self.id = node
        self.is_draining = False
        self._directory = directory
        self._known: dict[str, tuple[MemberRecord, float]] = {}
        self._listed_at = -math.inf
        self._listing = asyncio.Lock()

    async def some(self, nodes: Iterable[str]) -> list[MemberRecord]:
        """The others among these that are alive, in order. Without the directory: as last known."""
        others = [node for node in dict.fromkeys(nodes) if node != self.id]
        due_at = time.monotonic() - FRESH_SECONDS
        with contextlib.suppress(Unavailable):
            await self._read([n for n in others if self._known.get(n, (0, -math.inf))[1] < due_at])
        return [self._known[node][0] for node in others if node in self._known]

    async def others(self, max_age_seconds: float = FRESH_SECONDS) -> list[MemberRecord]:
        """`some` of all."""
        due_at = time.monotonic() - max_age_seconds
        with contextlib.suppress(Unavailable):
            async with self._listing:
                if self._listed_at < due_at:
                    began_at = time.monotonic()
                    listed = await self._directory.nodes()
                    await self._read(list({*listed, *self._known} - {self.id}))
                    self._listed_at = began_at
        return self.known

    @property
    def known(self) -> list[MemberRecord]:
        return [record for record, _ in self._known.values()]

    async def _read(self, nodes: list[str]) -> None:
        began_at = time.monotonic()
        for node, data in zip(nodes, await self._directory.records(nodes), strict=True):
            self._known.pop(node, None)
            with contextlib.suppress(DecodeError):
                if data and (record := MemberRecord.FromString(data)).node.id == node:
                    self._known[node] = record, began_at
