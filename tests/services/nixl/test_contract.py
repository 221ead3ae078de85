"""The transports' contract, with NIXL over UCX's TCP and shared memory."""

import pytest

from tests.services.nixl import ucx
from tests.support.daemon import wait_until
from tests.support.tls import NetworkDaemon
from tests.wire import test_hangs
from tests.wire.conftest import Route
from tests.wire.test_contract import *  # noqa: F403


@pytest.fixture(scope="module", params=[ucx.TCP, ucx.SHARED_MEMORY], ids=["tcp", "shared memory"])
def _daemon(request):
    daemon = NetworkDaemon(nixl=True, host_memory="64MiB", disk_size="256MiB")
    with ucx.using(request.param):
        try:
            yield daemon.start()
        finally:
            daemon.close()


@pytest.fixture
def route(_daemon):
    yield Route("nixl", _daemon)
    _daemon.assert_idle()
    _daemon.close_clients()
    wait_until(lambda: _daemon.status()["connections"] == 0)


@pytest.mark.parametrize("copy", ["send", "receive"])
def test_a_stop_in_mid_copy_is_a_shorter_hit(route, spec, session, copy):
    test_hangs.test_a_stop_in_mid_copy_is_a_shorter_hit(route, spec, session, copy)
