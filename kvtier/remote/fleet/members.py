"""This node's heartbeat, and what it knows of the others. It reads only the ones that it needs."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable

from google.protobuf.message import DecodeError

from kvtier.core.errors import Unavailable
from kvtier.remote.fleet.directory import Directory
from kvtier.wire.v1.nodes_pb2 import MemberRecord

log = logging.getLogger(__name__)

FRESH_SECONDS = 1.0
"""How long another node's record is used before it is read again."""
_BEATS_PER_TIMEOUT = 5
_RETRY_SECONDS = 0.5


def _place(record: MemberRecord) -> tuple[str, str, int]:
    return record.node.address, record.bulk_host, record.bulk_port


class Members:
    def __init__(self, directory: Directory, node: str, timeout_seconds: float) -> None:
        self.id = node
        self.is_draining = False
        self.count = 1
        """The nodes that the directory had at the last heartbeat."""
        self.describe: Callable[[], MemberRecord] = MemberRecord
        self.on_forgotten: Callable[[], None] = lambda: None
        self._directory = directory
        self._timeout_seconds = timeout_seconds
        self._known: dict[str, tuple[MemberRecord, float]] = {}
        self._listed_at = -math.inf
        self._listing = asyncio.Lock()
        self._beating = asyncio.Lock()
        self._has_joined = False
        self._has_left = False

    async def run(self) -> None:
        period_seconds = self._timeout_seconds / _BEATS_PER_TIMEOUT
        while True:
            await self.beat()
            is_down = bool(self._directory.note)
            await asyncio.sleep(min(period_seconds, _RETRY_SECONDS if is_down else math.inf))

    async def beat(self) -> None:
        """Never fails: the directory's `note` tells."""
        async with self._beating:
            if self._has_left:
                return
            with contextlib.suppress(Unavailable):
                if not await self._beat():
                    await self._take_new_id()
                    await self._beat()

    async def _beat(self) -> bool:
        """False if another node has used this one's id since its last heartbeat."""
        ours = self.describe()
        beat = await self._directory.beat(self.id, ours.SerializeToString(), self._timeout_seconds)
        # At first the record may be this node's own, from before a restart.
        is_first, self._has_joined, self.count = not self._has_joined, True, beat.nodes
        if not beat.was_known:
            self.on_forgotten()
        with contextlib.suppress(DecodeError):
            if beat.replaced and not is_first:
                return _place(MemberRecord.FromString(beat.replaced)) == _place(ours)
        return True

    async def _take_new_id(self) -> None:
        shared, self.id = self.id, secrets.token_hex(8)
        log.warning("a node with a copy of this data_dir has the id %s; taking %s", shared, self.id)
        await self._directory.leave(shared)

    async def leave(self) -> None:
        async with self._beating:
            self._has_left = True
            with contextlib.suppress(Unavailable):
                await self._directory.leave(self.id)
            await self._directory.close()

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
