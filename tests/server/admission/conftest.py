import pytest

from kvtier.wire.v1 import capacity_pb2 as pb
from tests.support.daemon import Daemon


class CapacityDaemon(Daemon):
    def capacity(self):
        return self.call(pb.GetCapacityRequest(), pb.CapacityStatus)

    def model(self, name):
        return next((it for it in self.capacity()["models"] if it["model"] == name), None)

    def tickets_of(self, tenant):
        found = self.call(pb.ListTenantsRequest(tenant=tenant), pb.ListTenantsResponse)
        return found["tenants"][0]["tickets"]

    def set_gate(self, gate):
        return self.call(pb.SetGateRequest(gate=gate), pb.CapacityStatus)


@pytest.fixture
def make_daemon():
    daemons = []

    def make(**settings):
        daemons.append(CapacityDaemon(**settings))
        return daemons[-1]

    yield make
    for daemon in daemons:
        daemon.close()


@pytest.fixture(scope="module")
def daemon():
    no_gate = '{"close_gate": false}'
    daemon = CapacityDaemon(yield_after="10ms", ticket_timeout="60s", ladder=no_gate).start()
    yield daemon
    daemon.close()
