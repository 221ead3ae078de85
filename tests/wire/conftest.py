import dataclasses

import pytest

from tests.support.daemon import wait_until
from tests.support.tls import Authority, NetworkDaemon

# Each with the counter of the bytes that it moves. tests/services/nixl has one more.
TRANSPORTS = {
    "local": None,
    "rings": "bulk_bytes",
    "bulk": "bulk_bytes",
    "bulk-tls": "bulk_bytes",
    "streams": "stream_bytes",
}
_COUNTERS = ("bulk_bytes", "stream_bytes", "nixl_bytes")


@dataclasses.dataclass
class Route:
    """A daemon, and one way to it."""

    name: str
    daemon: NetworkDaemon

    @property
    def options(self):
        address = self.daemon.unix if self.name in ("local", "rings") else self.daemon.tcp
        transport = {"streams": "streams", "rings": "sockets", "nixl": "nixl"}.get(
            self.name, "auto"
        )
        return self.daemon.options | {"address": address, "transport": transport}

    def cache(self, spec, **options):
        return self.daemon.cache(spec, **self.options | options)

    def moved(self):
        counters = self.daemon.status()["counters"]
        return {name: counters.get(name, 0) for name in _COUNTERS}

    def assert_carried(self, before, size_bytes):
        """This transport moved exactly so much, and no other did its work."""
        own = (TRANSPORTS | {"nixl": "nixl_bytes"})[self.name]
        after = {name: count + size_bytes * (name == own) for name, count in before.items()}
        wait_until(lambda: self.moved() == after)


@pytest.fixture(scope="package")
def daemons(tmp_path_factory):
    """Without TLS and with it. A test that stops one starts it again."""
    authority = Authority(tmp_path_factory.mktemp("tls"))
    cert, key = authority.issue("daemon")
    sizes = {"host_memory": "64MiB", "disk_size": "256MiB"}
    made = {
        False: NetworkDaemon(**sizes),
        True: NetworkDaemon({"tls_ca": str(authority.cert)}, tls_cert=cert, tls_key=key, **sizes),
    }
    try:
        yield {is_tls: daemon.start() for is_tls, daemon in made.items()}
    finally:
        for daemon in made.values():
            daemon.close()


@pytest.fixture(params=TRANSPORTS)
def route(request, daemons):
    daemon = daemons[request.param == "bulk-tls"]
    yield Route(request.param, daemon)
    daemon.assert_idle()
    daemon.close_clients()
    wait_until(lambda: daemon.status()["connections"] == 0)
