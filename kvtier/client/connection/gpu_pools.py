"""Maps the gpu tier's pools for a client, and says why when its GPU copies take a slower path."""

import contextlib
import logging
import threading

from kvtier.core.errors import Error, Unavailable
from kvtier.memory.gpu.device import DeviceError
from kvtier.memory.gpu.pool import DevicePool, PoolHandle
from kvtier.threads.interrupts import holding
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.transports.local import LocalTransport
from kvtier.wire.v1 import cache_pb2 as pb

log = logging.getLogger(__name__)

_REPORT_SECONDS = 1.0


class GpuPoolMapper:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._mapping = threading.RLock()
        self._logged: set[str] = set()
        self._reported: dict[str, int] = {}
        """For each subject, the connection on which the daemon last heard of it."""

    def has_pool(self, transport: LocalTransport, uuid: str, deadline: Deadline) -> bool:
        """Maps this GPU's pool on first use. One try is made for each connection."""
        pools = transport.gpu_pools

        def map_once() -> None:
            if uuid not in pools:
                pools[uuid] = self._map(transport.connection, uuid, deadline)

        if uuid not in pools:
            late = Unavailable("another thread did not map the gpu tier in time")
            holding(self._mapping, deadline.left_seconds, map_once, late)
        return pools[uuid] is not None

    def _map(self, connection: int, uuid: str, deadline: Deadline) -> DevicePool | None:
        request = pb.GetGpuPoolsRequest(lease=pb.LeaseId(connection=connection))
        offered = self._channel.call(request, pb.GetGpuPoolsResponse, deadline).pools
        if not offered:
            return None
        if found := next((pool for pool in offered if pool.uuid == uuid), None):
            try:
                return DevicePool.attach(PoolHandle(uuid, found.ipc_handle, found.size_bytes))
            except DeviceError as error:
                cause = f"CUDA IPC failed ({error}); share the daemon's IPC and PID namespaces"
        else:
            cause = "the daemon has no pool there; check its CUDA_VISIBLE_DEVICES"
        reason = f"KV on {uuid} goes through host memory, which is slower, since {cause}"
        self.warn(connection, f"pool {uuid}", reason, deadline)
        return None

    def warn(self, connection: int, subject: str, reason: str, deadline: Deadline) -> None:
        """`report`, with one log line for each subject."""
        if subject not in self._logged:
            self._logged.add(subject)
            log.warning("%s", reason)
        self.report(connection, subject, reason, deadline)

    def report(self, connection: int, subject: str, reason: str, deadline: Deadline) -> None:
        """Have `status` show the reason. A daemon that restarts is told again."""
        if self._reported.get(subject) != connection:
            with contextlib.suppress(Error):
                request = pb.ReportRequest(fallback=reason)
                self._channel.call(request, pb.ReportResponse, deadline.within(_REPORT_SECONDS))
                self._reported[subject] = connection
