"""Keeps this node's record in the directory."""

import asyncio
import contextlib
import logging
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from kvtier.core.errors import Unavailable
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.members import Members
from kvtier.wire.v1.nodes_pb2 import MemberRecord

log = logging.getLogger(__name__)

_BEATS_PER_TIMEOUT = 5
_RETRY_SECONDS = 0.5


def _place(record: MemberRecord) -> tuple[str, str, int]:
    return record.node.address, record.bulk_host, record.bulk_port


@dataclass(eq=False)
class Heartbeat:
    directory: Directory
    members: Members
    timeout_seconds: float
    describe: Callable[[], MemberRecord]
    on_forgotten: Callable[[], None]
    """Called when the directory turns out not to know this node."""

    def __post_init__(self) -> None:
        self.count = 1
        """The nodes that the directory had at the last heartbeat."""
        self._beating = asyncio.Lock()
        self._has_joined = False
        self._has_left = False

    async def run(self) -> None:
        period_seconds = self.timeout_seconds / _BEATS_PER_TIMEOUT
        while True:
            await self.beat()
            is_down = bool(self.directory.note)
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
        beat = await self.directory.beat(
            self.members.id, ours.SerializeToString(), self.timeout_seconds
        )
        # At first the record may be this node's own, from before a restart.
        is_first, self._has_joined, self.count = not self._has_joined, True, beat.nodes
        if not beat.was_known:
            self.on_forgotten()
        with contextlib.suppress(DecodeError):
            if beat.replaced and not is_first:
                return _place(MemberRecord.FromString(beat.replaced)) == _place(ours)
        return True

    async def _take_new_id(self) -> None:
        shared, new = self.members.id, secrets.token_hex(8)
        self.members.id = new
        log.warning("a node with a copy of this data_dir has the id %s; taking %s", shared, new)
        await self.directory.leave(shared)

    async def leave(self) -> None:
        async with self._beating:
            self._has_left = self.members.is_draining = True
            with contextlib.suppress(Unavailable):
                await self.directory.leave(self.members.id)
            await self.directory.close()
