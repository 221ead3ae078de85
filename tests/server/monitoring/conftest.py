import pytest

from tests.support.tls import NetworkDaemon


@pytest.fixture(scope="session")
def watched():
    """Tests keep to `spec` and `session`, and compare its metrics before and after."""
    daemon = NetworkDaemon(host_memory="4MiB", policy="lru", log_format="json", log_level="debug")
    yield daemon.start()
    daemon.close()


@pytest.fixture
def cache(watched, spec):
    with watched.client(address=watched.unix) as client:
        yield client.cache(spec, timeout=20)
