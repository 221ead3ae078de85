"""A node's heartbeat and services, once it knows the ports that it got."""

import logging
from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Gauge

from kvtier.remote.fleet.drain import drain
from kvtier.remote.fleet.heartbeat import Heartbeat
from kvtier.server.assembly.core import Core
from kvtier.server.assembly.fleet import Fleet
from kvtier.server.auth.tls import ServerTls
from kvtier.server.config.settings import Settings
from kvtier.server.fleet.joining import advertised
from kvtier.server.fleet.node import NodeService
from kvtier.wire.security.watched import Watched
from kvtier.wire.v1.cluster_pb2 import Node
from kvtier.wire.v1.nodes_pb2 import MemberRecord

log = logging.getLogger(__name__)


def build_node(
    settings: Settings,
    core: Core,
    fleet: Fleet,
    describe: Callable[[str], Node],
    addresses: list[str],
    bulk_port: int,
    tls: Watched[ServerTls] | None,
    metrics: CollectorRegistry,
) -> NodeService:
    directory, members = fleet.directory, fleet.members
    address, host = advertised(settings, addresses)
    log.info("node %s of the fleet at %s, as %s", members.id, directory.url, address)

    def record() -> MemberRecord:
        node, certificate = describe(address), tls.value.fingerprint if tls else b""
        node.id, node.is_draining = members.id, members.is_draining
        return MemberRecord(node=node, bulk_host=host, bulk_port=bulk_port, certificate=certificate)

    heartbeat = Heartbeat(directory, members, settings.node_timeout, record, fleet.on_forgotten)
    text = "Nodes in the directory at this one's last heartbeat."
    Gauge("kvtier_fleet_nodes", text, registry=metrics).set_function(lambda: heartbeat.count)
    text = "1 while the directory answers."
    Gauge("kvtier_directory_up", text, registry=metrics).set_function(lambda: not directory.note)
    hand_over = partial(drain, core.sync, fleet.estimator, core.upkeep.flush, fleet.handover.give)
    return NodeService(directory, members, heartbeat, fleet.ranker, hand_over)
