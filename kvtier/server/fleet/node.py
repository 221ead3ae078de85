"""The Locator and Cluster services of a node, and its place in the daemon."""

import asyncio
import logging
from functools import cached_property, partial

from prometheus_client import Gauge

from kvtier.core.errors import Unavailable
from kvtier.core.limits import check_name
from kvtier.remote.fleet.drain import drain
from kvtier.remote.fleet.fleet import Fleet
from kvtier.remote.fleet.handover import give
from kvtier.remote.fleet.members import FRESH_SECONDS
from kvtier.remote.fleet.ranking import rank
from kvtier.server.fleet.alone import AloneService
from kvtier.server.fleet.joining import advertised
from kvtier.server.fleet.lending import Lending
from kvtier.server.parts import Parts
from kvtier.server.rpc.guard import Call
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import cluster_pb2 as pb
from kvtier.wire.v1.nodes_pb2 import MemberRecord

log = logging.getLogger(__name__)


class NodeService(AloneService):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        assert isinstance(parts.store.elsewhere, Fleet)
        self._fleet = fleet = parts.store.elsewhere
        self._members = fleet.members
        if (tls := parts.security.tls) is not None:
            fleet.peers.context = lambda: tls.value.peer
        self._lending = parts.nodes = Lending(fleet)
        self._members.describe = self._record
        parts.on_stop.append(self._leave)
        Gauge(
            "kvtier_fleet_nodes",
            "Nodes in the directory at this one's last heartbeat.",
            registry=parts.metrics,
        ).set_function(lambda: fleet.members.count)
        Gauge(
            "kvtier_directory_up", "1 while the directory answers.", registry=parts.metrics
        ).set_function(lambda: not fleet.directory.note)

    @cached_property
    def _advertised(self) -> tuple[str, str]:
        """Known only once the daemon listens."""
        address, host = advertised(self._parts.settings, self._parts.addresses)
        log.info(
            "node %s of the fleet at %s, as %s",
            self._members.id,
            self._fleet.directory.url,
            address,
        )
        return address, host

    def _record(self) -> MemberRecord:
        node = self.describe()
        node.id, node.is_draining = self._members.id, self._members.is_draining
        node.address, host = self._advertised
        port, tls = self._lending.bulk_port, self._parts.security.tls
        certificate = tls.value.fingerprint if tls else b""
        return MemberRecord(node=node, bulk_host=host, bulk_port=port, certificate=certificate)

    async def _leave(self, deadline: Deadline) -> None:
        self._members.is_draining = True
        await self._members.leave()

    async def locate(self, request: pb.LocateRequest, call: Call) -> pb.LocateResponse:
        session_id = check_name("session id", request.session)
        ranked = await rank(self._fleet, call.tenant, session_id, call.deadline)
        if not ranked:
            raise Unavailable("every node that this one knows of is draining")
        return pb.LocateResponse(
            locations=(
                pb.Location(address=member.node.address, seconds=seconds, tokens=tokens)
                for member, seconds, tokens in ranked
            )
        )

    async def list_nodes(self, request: pb.ListNodesRequest, call: Call) -> pb.ListNodesResponse:
        if self._fleet.directory.note:
            await self._members.beat()
        members = [self._record(), *await self._members.others(0.0)]
        return pb.ListNodesResponse(
            nodes=sorted((member.node for member in members), key=lambda node: node.address),
            this_node=self._members.id,
            directory=str(self._fleet.directory.url),
            note=self._fleet.directory.note,
        )

    async def drain(self, request: pb.DrainRequest, call: Call) -> pb.DrainResponse:
        self._members.is_draining = not request.cancel
        log.info("back in service" if request.cancel else "draining")
        await self._members.beat()
        # Until then, other nodes may still name this one to routers, or leave it out.
        await asyncio.sleep(min(FRESH_SECONDS, call.deadline.left_seconds / 4))
        if request.cancel:
            return pb.DrainResponse()
        return await drain(self._store, partial(give, self._fleet), call.deadline)
