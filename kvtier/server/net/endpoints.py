"""All that the daemon listens on: gRPC, call sockets, shared memory, the bulk socket and HTTP."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvtier.core.errors import StartupError
from kvtier.server.auth.access import Access
from kvtier.server.auth.tls import grpc_credentials
from kvtier.server.config.security import resolve
from kvtier.server.config.settings import Settings
from kvtier.server.net.bulk import BulkServer, NodeServer
from kvtier.server.net.bulk_requests import BulkRequests
from kvtier.server.net.calls import CallServer
from kvtier.server.net.http import HttpServer, Route
from kvtier.server.net.inline import InlineCopies
from kvtier.server.net.local import LocalServer
from kvtier.server.net.misses import FilterServer
from kvtier.server.net.nixl import NixlCopier
from kvtier.server.net.workers import WorkerRegistry
from kvtier.server.rpc.guard import GuardedMethods, Method, OnCall
from kvtier.wire.address import Address, TcpAddress, UnixAddress, parse_address
from kvtier.wire.rpc.channel import MESSAGE_OPTIONS, SERVICES
from kvtier.wire.sockets.listen import shut_down_accepted
from kvtier.wire.transports.local_frames import memory_socket

log = logging.getLogger(__name__)

_MAX_CALLS = 4096
_OPTIONS = [
    *MESSAGE_OPTIONS,
    ("grpc.so_reuseport", 0),
    # Ends the calls of a host that has vanished, which would otherwise count for two hours.
    ("grpc.keepalive_time_ms", 60_000),
]


@contextlib.contextmanager
def _listening(address: object, setting: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise StartupError(f"can't listen on {address}: {error}; change {setting}") from None


class Endpoints:
    """Call the methods in their order: fixed ports first, or the bulk socket could take one."""

    def __init__(
        self, settings: Settings, access: Access, workers: WorkerRegistry, filters: FilterServer
    ) -> None:
        self._settings = settings
        self._access = access
        self._workers = workers
        self._filters = filters
        self.calls = CallServer(access, InlineCopies(workers))
        self.nixl = NixlCopier(workers.host, workers.counters) if settings.nixl else None
        self._bulk = BulkRequests(workers, self.nixl)
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=_OPTIONS, maximum_concurrent_rpcs=_MAX_CALLS)
        self._listeners: list[BulkServer | HttpServer] = []
        self._tls_ports: set[int] = set()
        self._access.on_distrust.append(lambda: shut_down_accepted(self._tls_ports))

    def listen(self, address: Address, cleanup: contextlib.ExitStack) -> Address:
        """Returns the address with the port that it got."""
        with _listening(address, "listen"):
            if isinstance(address, UnixAddress):
                local = LocalServer(
                    address, self._access, self._workers, self.calls, self._filters, self._bulk
                )
                cleanup.callback(local.close)
                self._server.add_insecure_port(address.target)
                for path in (address.path, memory_socket(address)):
                    path.chmod(0o660 if self._settings.socket_mode == "group" else 0o600)
                return address
            if (tls := self._access.tls) is None:
                return TcpAddress(address.host, self._server.add_insecure_port(str(address)))
            port = self._server.add_secure_port(str(address), grpc_credentials(tls))
            self._tls_ports.add(port)
            return TcpAddress(address.host, port)

    def listen_http(self, routes: dict[str, Route]) -> None:
        if self._settings.http is None:
            return
        address = parse_address(self._settings.http)
        assert isinstance(address, TcpAddress)
        with _listening(address, "http"):
            server = HttpServer(address, self._access, routes)
        self._listeners.append(server)
        scheme = "https" if self._access.tls else "http"
        log.info("HTTP is on %s://%s", scheme, TcpAddress(address.host, server.port))

    def listen_bulk(self, addresses: Sequence[Address], nodes: NodeServer | None) -> int:
        port, tls = self._settings.bulk_port, self._access.tls
        hosts = [address for address in addresses if isinstance(address, TcpAddress)]
        if port is None or not (hosts or nodes):
            return 0
        ips = list(dict.fromkeys(ip for host in hosts for ip in resolve(host, "listen")))
        with _listening(f"port {port}", "bulk_port"):
            # Without a TCP address, a fleet is one of daemons on this machine.
            server = BulkServer(ips or ["127.0.0.1"], port, tls, self._bulk, self.calls, nodes)
        self._tls_ports.add(server.port)
        self._listeners.append(server)
        log.info("the bulk socket is on port %d", server.port)
        return server.port

    async def start(self, services: Mapping[str, object], on_call: OnCall) -> None:
        """`services` are by their gRPC names."""
        methods = [
            Method(method, services[service.name], self._workers, on_call)
            for service in SERVICES
            for method in service.methods
        ]
        self.calls.start(methods)
        self._server.add_generic_rpc_handlers([GuardedMethods(methods, self._access)])
        names = [service.full_name for service in SERVICES]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        for name in ("", *names):
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        await self._health.enter_graceful_shutdown()
        await asyncio.gather(self._server.stop(grace_seconds), self.calls.stop(grace_seconds))
        for listener in self._listeners:
            await listener.close()
        await self._bulk.close()
        if self.nixl is not None:
            await self.nixl.close()
