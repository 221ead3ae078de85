"""The Locator and Cluster services of a daemon without a directory: a fleet of one."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import check_name
from kvtier.history import HistorySync
from kvtier.policy.costs.model import Costs
from kvtier.remote.fleet.drain import drain
from kvtier.remote.fleet.estimates import Estimator, RestoreForecast
from kvtier.server.rpc.guard import Call
from kvtier.wire.v1 import cluster_pb2 as pb
from kvtier.wire.v1.nodes_pb2 import Answer


@dataclass
class AloneService:
    sync: HistorySync
    estimator: Estimator
    costs: Costs
    describe: Callable[[], pb.Node]
    flush: Callable[[], Awaitable[None]]

    async def locate(self, request: pb.LocateRequest, call: Call) -> pb.LocateResponse:
        estimator = self.estimator
        name = call.tenant_for(request.tenant), check_name("session id", request.session)
        found = await estimator.here(*name) or await estimator.in_s3(*name, call.deadline)
        by_node = {"": found} if found else {}
        forecast = RestoreForecast(self.costs, by_node, (), self.sync.has_bucket)
        here = pb.Location(seconds=forecast.seconds(""), tokens=forecast.tokens(""))
        return pb.LocateResponse(locations=[here])

    async def list_nodes(self, request: pb.ListNodesRequest, call: Call) -> pb.ListNodesResponse:
        return pb.ListNodesResponse(nodes=[self.describe()])

    async def drain(self, request: pb.DrainRequest, call: Call) -> pb.DrainResponse:
        async def hand_on(*_: object) -> Answer:
            return Answer(refusal="this daemon runs without --directory")

        if not self.sync.has_bucket:
            raise InvalidArgument(
                "this daemon runs without --s3, so nobody can take its sessions; "
                "`kvtier-admin export` saves their histories"
            )
        if request.cancel:
            return pb.DrainResponse()
        return await drain(self.sync, self.estimator, self.flush, hand_on, call.deadline)
