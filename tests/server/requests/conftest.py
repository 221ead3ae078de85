import pytest

from tests.support.admin import admin_of as admin_of
from tests.support.daemon import Daemon


@pytest.fixture(scope="package")
def small():
    """Its one tier holds 32 chunks."""
    daemon = Daemon(host_memory="2MiB", disk_size=0, policy="lru").start()
    yield daemon
    daemon.close()
