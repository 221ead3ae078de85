"""The Locator and Cluster services of a node."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kvtier.core.errors import Unavailable
from kvtier.core.limits import check_name
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.heartbeat import Heartbeat
from kvtier.remote.fleet.members import FRESH_SECONDS, Members
from kvtier.remote.fleet.ranking import Ranker
from kvtier.server.rpc.guard import Call
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import cluster_pb2 as pb

log = logging.getLogger(__name__)


@dataclass
class NodeService:
    directory: Directory
    members: Members
    heartbeat: Heartbeat
    ranker: Ranker
    hand_over: Callable[[Deadline], Awaitable[pb.DrainResponse]]

    async def locate(self, request: pb.LocateRequest, call: Call) -> pb.LocateResponse:
        session_id, own = check_name("session id", request.session), self.heartbeat.describe()
        tenant = call.tenant_for(request.tenant)
        if not (ranked := await self.ranker.rank([own], tenant, session_id, call.deadline)):
            raise Unavailable("every node that this one knows of is draining")
        return pb.LocateResponse(
            locations=(
                pb.Location(address=member.node.address, seconds=seconds, tokens=tokens)
                for member, seconds, tokens in ranked
            )
        )

    async def list_nodes(self, request: pb.ListNodesRequest, call: Call) -> pb.ListNodesResponse:
        if self.directory.note:
            await self.heartbeat.beat()
        members = [self.heartbeat.describe(), *await self.members.others(0.0)]
        return pb.ListNodesResponse(
            nodes=sorted((member.node for member in members), key=lambda node: node.address),
            this_node=self.members.id,
            directory=str(self.directory.url),
            note=self.directory.note,
        )

    async def drain(self, request: pb.DrainRequest, call: Call) -> pb.DrainResponse:
        self.members.is_draining = not request.cancel
        log.info("back in service" if request.cancel else "draining")
        await self.heartbeat.beat()
        # Until then, other nodes may still name this one to routers, or leave it out.
        await asyncio.sleep(min(FRESH_SECONDS, call.deadline.left_seconds / 4))
        if request.cancel:
            return pb.DrainResponse()
        return await self.hand_over(call.deadline)
