"""Snapshots of recurrent state, between two daemons on one bucket."""

import dataclasses
from contextlib import ExitStack, closing

import pytest

from tests.s3.fixtures import Prefix
from tests.support import s3
from tests.support.daemon import Daemon
from tests.support.kv import CHUNK, tokens_for
from tests.support.state import HYBRID, RECURRENT, restore, save

TOKENS, OTHER = tokens_for(1, 100 * CHUNK), tokens_for(2, 100 * CHUNK)
_SNAPSHOT = b"kvt-snap".hex()


class Rig(ExitStack):
    def __init__(self, endpoint):
        super().__init__()
        self.bucket = Prefix(self.enter_context(closing(s3.client(endpoint))))
        self.proxy = self.enter_context(s3.FaultyProxy(endpoint))
        shared = {"s3": self.bucket.url, "s3_poll": "1h", "policy": "lru", "disk_size": 0}
        self.a, self.b = (
            self.enter_context(closing(Daemon(s3_endpoint=at, **shared))).start()
            for at in (endpoint, self.proxy.endpoint)
        )

    def snapshots(self):
        return {name for name in self.bucket.chunks() if _SNAPSHOT in name}

    def questions(self):
        """How often `b` has asked for a snapshot since the last call."""
        asked, self.proxy.requests = self.proxy.requests, []
        return sum(method == "HEAD" and _SNAPSHOT in path for method, path in asked)


@pytest.fixture(scope="module")
def _rig(endpoint):
    with Rig(endpoint) as rig:
        yield rig


@pytest.fixture
def rig(_rig):
    _rig.questions()
    yield _rig
    for daemon in (_rig.a, _rig.b):
        daemon.flush()
        daemon.assert_sound()


@pytest.fixture(params=[HYBRID, RECURRENT], ids=["hybrid", "recurrent"])
def spec(request):
    return dataclasses.replace(request.param, name=request.node.nodeid)


def test_one_question_finds_a_sessions_latest_snapshot(rig, spec, session):
    save(rig.a.cache(spec), session, TOKENS[:900], [600, 900])
    rig.a.flush()
    cache = rig.b.cache(spec)
    got = restore(cache, session, TOKENS[:1500], tokens=TOKENS[:1500])
    assert (got.by_tier, rig.questions()) == ({"s3": 900}, 1)
    assert restore(cache, session, TOKENS[:1500], tokens=TOKENS[:1500]).by_tier == {"host": 900}
    assert rig.questions() == 0
    edited = TOKENS[:700] + OTHER[:300]
    assert restore(cache, session, edited, tokens=edited).ready == 600


def test_a_stale_daemons_snapshot_replaces_no_longer_history(rig, spec, session):
    ours, theirs = rig.a.cache(spec), rig.b.cache(spec)
    save(ours, session, TOKENS[:100], wait_for_s3=True)
    save(theirs, session, TOKENS[:900], wait_for_s3=True)
    save(ours, session, TOKENS[:600], wait_for_s3=True)
    assert ours.history(session) == theirs.history(session) == TOKENS[:900]


def test_a_damaged_snapshot_gives_way_to_the_one_before(rig, spec, session):
    before = rig.snapshots()
    save(rig.a.cache(spec), session, TOKENS[:900], [600, 900])
    rig.a.flush()
    latest = max(rig.snapshots() - before)
    rig.bucket.put(latest, rig.bucket.get(latest)[:-8] + b"damaged!")
    assert restore(rig.b.cache(spec), session, TOKENS[:900]).ready == 600


def test_a_bare_prefix_is_found_near_either_end_of_a_long_prompt(rig, spec):
    shared = 3 * CHUNK
    save(rig.a.cache(spec), None, TOKENS[:shared])
    rig.a.flush()
    cache, prompt = rig.b.cache(spec), TOKENS[:shared] + OTHER[: 60 * CHUNK]
    assert cache.lookup(OTHER) == 0
    assert rig.questions() == (0 if spec.layers else 32)
    assert cache.lookup(prompt) == shared
    assert rig.questions() == (3 if spec.layers else 32)
    assert restore(cache, None, prompt[:1000], tokens=prompt[:1000]).by_tier == {"s3": shared}


def test_an_edit_and_a_delete_elsewhere_leave_none_of_a_sessions_snapshots(rig, spec, session):
    before, ours, theirs = rig.snapshots(), rig.a.cache(spec), rig.b.cache(spec)
    save(ours, session, TOKENS[:900], [600, 900])
    rig.a.flush()
    first, _ = sorted(rig.snapshots() - before)
    theirs.save(session, TOKENS[:700] + OTHER[:5], replace=True)
    rig.b.flush()
    assert rig.snapshots() - before == {first}
    assert ours.history(session)[-5:] == OTHER[:5]
    assert ours.lookup(TOKENS[:900], session_id=session) == 600
    assert theirs.delete(session)
    assert rig.snapshots() == before


def test_a_drop_finds_a_snapshot_that_the_session_does_not_list(rig, spec, session):
    before = rig.snapshots()
    save(rig.a.cache(spec), None, TOKENS[:CHUNK])
    rig.a.flush()
    save(cache := rig.b.cache(spec), session, TOKENS[:100])
    cache.save(session, TOKENS[:300])
    rig.b.flush()
    shown = rig.b.show(session)["kv"][0]["snapshots"]
    assert [(one["position"], one["tiers"]) for one in shown] == [
        (100, ["host", "s3"]),
        (CHUNK, ["s3"]),
    ]
    assert cache.drop(session)
    assert rig.snapshots() == before


def test_locate_counts_tokens_up_to_a_snapshot_that_the_node_has(rig, spec, session):
    save(rig.a.cache(spec), session, TOKENS[:900], [880])
    rig.a.flush()
    (near,), (far,) = (one.client().locate(session) for one in (rig.a, rig.b))
    assert (near.tokens, far.tokens) == (880, 0)
    assert near.seconds > 0 and far.seconds > 0
