"""The Locator and Cluster services of a daemon without a directory: a fleet of one."""

import time
from importlib.metadata import version

from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import check_name
from kvtier.remote.fleet.drain import drain
from kvtier.remote.fleet.estimates import Outlook, estimate_here, estimate_in_s3
from kvtier.server.parts import Parts
from kvtier.server.rpc.guard import Call
from kvtier.wire.v1 import cluster_pb2 as pb
from kvtier.wire.v1.admin_pb2 import HistoryStatus
from kvtier.wire.v1.nodes_pb2 import Answer


class AloneService:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._store = parts.store
        self._started_at = time.monotonic()
        self._version = version("kvtier")

    def describe(self) -> pb.Node:
        sessions, mover = self._store.sessions, self._store.mover
        node = pb.Node(
            address=self._parts.addresses[0],
            version=self._version,
            uptime_seconds=time.monotonic() - self._started_at,
            history=HistoryStatus(
                sessions=sessions.count,
                used_bytes=sessions.quota.used_bytes,
                capacity_bytes=sessions.quota.capacity_bytes,
                s3_pending=(backlog := self._store.elsewhere.backlog()).histories,
                s3_lag_seconds=backlog.lag_seconds,
            ),
        )
        for tier in mover.placement.tiers:
            if tier.bit & mover.local_tiers and tier.name not in self._parts.tiers_off:
                node.tiers[tier.name].used_bytes += tier.used_bytes
                node.tiers[tier.name].capacity_bytes += tier.capacity_bytes
                node.tiers[tier.name].chunks += tier.chunks
        return node

    async def locate(self, request: pb.LocateRequest, call: Call) -> pb.LocateResponse:
        store, name = self._store, (call.tenant, check_name("session id", request.session))
        found = await estimate_here(store, *name)
        found = found or await estimate_in_s3(store, *name, call.deadline)
        outlook = Outlook(
            store.mover.costs, {"": found} if found else {}, (), store.elsewhere.is_on
        )
        here = pb.Location(seconds=outlook.seconds(""), tokens=outlook.tokens(""))
        return pb.LocateResponse(locations=[here])

    async def list_nodes(self, request: pb.ListNodesRequest, call: Call) -> pb.ListNodesResponse:
        return pb.ListNodesResponse(nodes=[self.describe()])

    async def drain(self, request: pb.DrainRequest, call: Call) -> pb.DrainResponse:
        async def hand_on(*_: object) -> Answer:
            return Answer(refusal="this daemon runs without --directory")

        if not self._store.elsewhere.is_on:
            raise InvalidArgument(
                "this daemon runs without --s3, so nobody can take its sessions; "
                "`kvtier-admin export` saves their histories"
            )
        if request.cancel:
            return pb.DrainResponse()
        return await drain(self._store, hand_on, call.deadline)
