import contextlib

import pytest
from kvtier_bench.network.switch import Impairment, Network, is_isolated

from tests.s3.fixtures import proxy  # noqa: F401
from tests.support.fleet import Fleet, Valkey


@pytest.fixture(scope="session", autouse=True)
def _network():
    """Under `make test-network`, all packets between hosts are late, and some are lost."""
    with contextlib.ExitStack() as stack:
        if is_isolated():
            Fleet.network = stack.enter_context(Network())
            stack.enter_context(Fleet.network.impaired(Impairment(delay_seconds=0.003, loss=0.002)))
        yield


@pytest.fixture
def directory():
    with Valkey() as directory:
        yield directory


@pytest.fixture
def fleet(endpoint, directory):
    with Fleet(endpoint, directory.url) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def _trio(endpoint):
    with Valkey() as directory, Fleet(endpoint, directory.url) as fleet:
        yield fleet.start(3)


@pytest.fixture
def trio(_trio):
    """Three nodes that other tests use too: keep to `spec` and `session`, and stop none."""
    yield _trio
    for node in _trio:
        node.assert_sound()
