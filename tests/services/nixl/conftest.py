import pytest

from kvtier.client.connection.lease import ClientLease
from tests.services.nixl import ucx


@pytest.fixture(autouse=True)
def _no_inline_windows(monkeypatch):
    """A small window would travel with its call, and most tests would not reach NIXL."""
    monkeypatch.setattr(ClientLease, "_takes_inline", False)


@pytest.fixture
def over_tcp():
    with ucx.using(ucx.TCP):
        yield
