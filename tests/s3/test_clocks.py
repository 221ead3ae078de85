"""Daemons whose clocks are wrong, or are set while they run, go by the bucket's."""

import time
from email.utils import formatdate

import pytest

import kvtier
from kvtier.remote.histories.heads import folder
from kvtier.tiers.bucket import sealed
from kvtier.tiers.bucket.clock import BucketClock
from kvtier.wire.v1.records_pb2 import HeadRecord
from tests.s3.test_deletes import ID, TOKENS, is_absent, traces
from tests.support.clocks import set_clock, skew
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, restore, save


@pytest.fixture
def skewed(make_daemon, bucket, endpoint):
    def start(ahead_seconds, **settings):
        shared = {"s3": bucket.url, "s3_endpoint": endpoint, "s3_poll": "1h", "disk_size": 0}
        daemon = make_daemon(**shared | settings)
        skew(daemon, ahead_seconds)
        return daemon.start()

    return start


@pytest.mark.parametrize("seconds", [0.9, 300], ids=["unnoticed", "by minutes"])
def test_a_delete_on_a_slow_clock_leaves_nothing_of_a_save_on_a_fast_one(skewed, bucket, seconds):
    fast, slow = skewed(seconds), skewed(-seconds)
    fast.cache(SPEC).save(ID, TOKENS, wait_for_s3=True)
    assert slow.cache(SPEC).delete(ID)
    assert traces(bucket) == [] and is_absent(fast, ID)
    assert ("clock is" in slow.log) == (seconds > 5)


def test_a_delete_that_is_sent_again_spares_what_was_saved_on_its_tombstone(node, proxy, bucket):
    """The writer's clock was ahead, as that of 0.1.0 may be, so the delete lies in the future."""
    daemon, name = node(s3_endpoint=proxy.endpoint), folder("default", ID) + "head"
    other = (writer := node()).cache(SPEC)
    other.save(ID, TOKENS, wait_for_s3=True)
    head = HeadRecord.FromString(bucket.get(name)[20:])
    head.changed_at += 300
    bucket.put(name, sealed.seal(name, head))
    proxy.fail("403", methods=["POST", "DELETE"])
    assert daemon.cache(SPEC).delete(ID)
    wait_until(lambda: ID.encode() not in bucket.get(name))
    daemon.kill()
    assert is_absent(writer, ID)
    other.save(ID, [7], wait_for_s3=True)
    proxy.heal()
    daemon.start().flush()
    assert daemon.cache(SPEC).history(ID) == other.history(ID) == [7]


def test_turns_and_lifetimes_are_judged_on_one_clock(skewed, bucket):
    slow = skewed(-300, history_ttl="100s")
    slow.cache(SPEC).save("in use", [1], wait_for_s3=True)
    fast, began_at = skewed(300, history_ttl="101s"), time.time() - 5
    for deleter, other in ((slow, fast), (fast, slow)):
        deleter.cache(SPEC).delete(name := f"deleted by {deleter.address}")
        with pytest.raises(kvtier.SessionNotFound, match="during this turn"):
            other.cache(SPEC).save(name, [1], began_at=began_at)

    def saves_a_new_turn():
        try:
            return slow.cache(SPEC).save(name, [2], began_at=time.time())
        except kvtier.SessionNotFound:
            return False

    wait_until(saves_a_new_turn)
    wait_until(lambda: len(bucket.sizes("sweeps/")) == 2)
    assert fast.cache(SPEC).history("in use") == [1]
    time.sleep(1.5)
    assert (fast.counter("expired_sessions"), slow.counter("expired_sessions")) == (0, 0)


def test_a_clock_that_is_set_back_stalls_no_upload_and_prolongs_no_grace(skewed, proxy):
    daemon = skewed(0, s3_endpoint=proxy.endpoint, s3_poll="0.2s", s3_grace="3s")
    cache = daemon.cache(SPEC)
    proxy.fail("503")
    save(cache, ID, TOKENS)
    set_clock(daemon, -600)
    wait_until(lambda: restore(cache, ID, TOKENS, tokens=TOKENS).ready == 0)
    proxy.heal()
    wait_until(lambda: not daemon.status()["history"]["s3_pending"], 60)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([(0, 0.01)], 0),
        ([(-30, 31)], 0),  # It was long on its way.
        ([(120, 0.01)], 120),
        ([(120, 0.01), (90, 31)], 120),
        ([(120, 0.01), (0, 0.01)], 0),
        ([(86400, 0.01)], 0),
    ],
)
def test_the_estimate_follows_the_answers_and_not_their_delays(answers, expected):
    clock = BucketClock()
    for ahead_seconds, waited_seconds in answers:
        date = formatdate(time.time() + ahead_seconds, usegmt=True)
        clock.observe({"Date": f"{date}, {date}"}, waited_seconds)
    for nonsense in ({}, {"Date": "soon"}, {"Date": "Mon, 1 Jan 99999999999 00:00:00 GMT"}):
        clock.observe(nonsense, 0.0)
    assert clock.ahead_seconds() == pytest.approx(expected, abs=1.5 * bool(expected))
