"""What a feature of the daemon is given, and what it may add, before the daemon listens."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry

from kvtier.server.auth.access import Access
from kvtier.server.config.settings import Settings
from kvtier.server.net.bulk import Nodes
from kvtier.server.net.http import Route
from kvtier.server.net.workers import Workers
from kvtier.server.rpc.guard import OnCall
from kvtier.transfer.lifecycle import Store
from kvtier.wire.deadline import Deadline


@dataclass
class Parts:
    settings: Settings
    reread_settings: Callable[[], Settings]
    """Reads the config file again. Raises `StartupError`."""
    security: Access
    store: Store
    workers: Workers
    tiers_off: dict[str, str]
    cleanup: contextlib.ExitStack
    metrics: CollectorRegistry = field(default_factory=CollectorRegistry)
    services: dict[str, object] = field(default_factory=dict)
    """By each gRPC service's name."""
    on_call: OnCall = lambda path, code, seconds: None
    routes: dict[str, Route] = field(default_factory=dict)
    jobs: list[Callable[[], Awaitable[None]]] = field(default_factory=list)
    """Started once the daemon listens. None may end by itself."""
    on_stop: list[Callable[[Deadline], Awaitable[None]]] = field(default_factory=list)
    """Called at a shutdown, while the daemon still listens."""
    nodes: Nodes | None = None
    """Serves the other daemons of a fleet, on the bulk socket."""
    addresses: list[str] = field(default_factory=list)
    """Where it listens, each with the port that it got. Filled before the jobs start."""
