"""Admission and its clients go slow while nobody holds or awaits a slot."""

import pytest

from kvtier.wire.v1 import capacity_pb2 as pb
from tests.server.admission.rig import Rig


def test_it_rests_only_without_tickets():
    rig = Rig(slots=1)
    assert rig.admission.is_at_rest
    claim = rig.ask()
    assert not rig.admission.is_at_rest
    rig.release(claim)
    assert rig.admission.is_at_rest


def test_it_does_not_rest_until_the_ladder_is_down():
    rig = Rig(slots=1)
    rig.climb()
    assert rig.scheduler.is_empty
    assert not rig.admission.is_at_rest
    rig.sleep(600)
    assert rig.admission.is_at_rest


@pytest.mark.parametrize(("timeout", "rest_seconds"), [("2s", 0.5), ("1h", 2.0)])
def test_a_worker_is_told_to_call_well_within_its_time_out(make_daemon, timeout, rest_seconds):
    daemon = make_daemon(ticket_timeout=timeout).start()
    updated = daemon.call(pb.FollowRequest(holder=1), pb.FollowResponse)
    assert updated["rest_seconds"] == rest_seconds
