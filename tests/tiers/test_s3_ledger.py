"""Many daemons share a bucket's quota and its listings. Ranges are tiny here, so there are many."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest
from xxhash import xxh3_64_digest

from kvtier.tiers.base import TierError, TierFull
from kvtier.tiers.bucket import BucketError, sweep
from kvtier.tiers.s3 import S3Tier, objects, uses
from kvtier.tiers.s3.ledger import LEDGER
from tests.support.dict_bucket import DictBucket
from tests.tiers.contract import chunk, write
from tests.tiers.s3_contract import name_of

SIZE, RANGE = 57, 16
FOOTPRINT = SIZE + objects.HEADER_BYTES
A, B = b"a" * 32, b"b" * 32
PERIOD = {"period_seconds": 900.0}


@pytest.fixture
def bucket():
    return DictBucket()


@pytest.fixture
def daemon(bucket):
    with ExitStack() as stack:
        yield lambda chunks=10_000: stack.enter_context(
            closing(S3Tier(bucket, chunks * FOOTPRINT, compression="off", range_chunks=RANGE))
        )


def chunks(count, namespace=A):
    return [chunk((namespace, n), SIZE, namespace=namespace) for n in range(count)]


def held(bucket):
    return {key for key in bucket.copy() if key.startswith(objects.CHUNKS)}


def fill(tier, infos, used_at=lambda n: 1000.0 + n):
    for n, info in enumerate(infos):
        write(tier, info, used_at=used_at(n))
    tier.collect(0.0, None, ())
    return infos


def upload(tier, info, used_at):
    """As the write-back does."""
    for _ in range(4):
        with suppress(TierFull):
            return write(tier, info, used_at=used_at) or True
        tier.collect(0.0, None, (), **PERIOD, most_ranges=1)
    return False


def test_daemons_that_write_at_once_never_pass_the_quota(daemon, bucket):
    put, most = bucket.put, []
    bucket.put = lambda *given, **named: (put(*given, **named), most.append(len(held(bucket))))[0]

    def work(number):
        tier = daemon(100)
        infos = chunks(60, bytes([number]) * 32)
        return sum(upload(tier, info, time.time()) for info in infos)

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(work, range(6))) > 300
    assert 90 <= max(most) <= 100


@pytest.mark.parametrize("seed", range(5))
def test_the_ledger_never_counts_less_than_the_bucket_holds(daemon, bucket, seed):
    """Daemons write, delete, collect and die, and calls fail before or after they take effect."""
    rng, put, infos = random.Random(seed), bucket.put, chunks(80) + chunks(80, B)
    tiers, watcher = [daemon(60) for _ in range(3)], daemon(60)

    def failing_put(key, *given, **named):
        fate = rng.random() if key == LEDGER else 1
        etag = put(key, *given, **named) if fate > 0.05 else ""
        if fate < 0.1:
            raise BucketError("no answer")
        return etag

    bucket.put = failing_put
    for step in range(400):
        at, kind = rng.randrange(3), rng.random()
        with suppress(TierError):
            if kind < 0.7:
                write(tiers[at], rng.choice(infos), used_at=float(step))
            elif kind < 0.85:
                tiers[at].delete([info.key for info in rng.sample(infos, 5)])
            elif kind < 0.99:
                tiers[at]._ledger._refused_bytes = 0  # Or it would wait for a dead one's claim.
                tiers[at].collect(0.0, None, (), period_seconds=rng.choice([0, 900]), most_ranges=1)
            else:
                tiers[at] = daemon(60)
        watcher._ledger.refresh()
        granted_bytes = sum(grant.size_bytes for grant in watcher._ledger.record.grants.values())
        assert len(held(bucket)) * FOOTPRINT <= watcher.used_bytes + granted_bytes
        assert len(held(bucket)) <= 60
    assert len(watcher._ledger.record.ranges) > 1


def test_the_least_recently_used_leave_whichever_range_they_are_in(daemon, bucket):
    writer, user = daemon(), daemon()
    infos = fill(writer, chunks(100) + chunks(100, B))
    user.find(infos[:10])
    user.touch([info.key for info in infos[:10]], 5000.0)
    user.close()
    daemon(100).collect(0.0, None, ())
    daemon(100).collect(0.0, None, ())
    assert set(map(name_of, infos[:10] + infos[120:])) == held(bucket)


def test_each_range_is_listed_by_one_daemon_in_a_period(daemon, bucket):
    fill(daemon(), chunks(200))
    tiers = [daemon() for _ in range(8)]
    bucket.calls.clear()
    assert [tier.collect(0.0, None, (), **PERIOD).ranges for tier in tiers] == [0] * 8
    assert bucket.calls == {"get": 8}
    assert {tier.used_bytes for tier in tiers} == {200 * FOOTPRINT}

    bucket.ahead_seconds, ranges = 901.0, len(tiers[0]._ledger.record.ranges)
    done = [tier.collect(0.0, None, (), **PERIOD, most_ranges=1).ranges for tier in tiers * 9]
    assert done == [1] * ranges + [0] * (72 - ranges) and ranges >= 200 / RANGE
    assert bucket.calls["listed"] <= 200 + 5 * ranges


def test_ranges_join_again_when_their_chunks_expire(daemon, bucket):
    tier = daemon()
    fill(tier, chunks(100))
    for _ in range(2):
        tier.collect(2000.0, 902.5, ())
    assert len(held(bucket)) == 2 and len(tier._ledger.record.ranges) == 1
    assert len(list(bucket.list(uses.NOTES))) == 1


@pytest.mark.parametrize("rule", ["retired", "over its quota"])
def test_a_rule_that_one_daemon_knows_lists_only_the_ranges_that_it_concerns(daemon, bucket, rule):
    infos = fill(daemon(), chunks(200) + chunks(20, B))
    bucket.ahead_seconds = 300.0
    bucket.calls.clear()
    if rule == "retired":
        daemon().collect(0.0, None, {B}, **PERIOD)
    else:
        daemon().collect(0.0, None, (), {B: ("b", 5 * FOOTPRINT)}.get, **PERIOD)
    assert held(bucket) == set(map(name_of, infos[:200] + infos[215:] * (rule != "retired")))
    assert bucket.calls["listed"] < 60


def test_a_dead_daemons_claim_and_grant_pass_to_the_others(daemon, bucket, monkeypatch):
    dead, heir = daemon(40), daemon(40)
    infos = fill(dead, chunks(10))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(bucket, "list", lambda *_: 1 / 0)
        dead.collect(0.0, None, ())
    write(dead, chunk("unreported", SIZE))
    assert heir.collect(0.0, None, {A}).ranges == 0
    bucket.ahead_seconds = 300.0
    assert heir.collect(0.0, None, {A}).chunks == len(infos)
    assert all(upload(heir, info, 1.0) for info in chunks(39, B))
    assert len(held(bucket)) == 40


def test_a_bucket_of_the_first_release_is_taken_in_a_range_at_a_time(daemon, bucket):
    """It has no ledger, and a note may name any chunk. An old daemon is still writing."""
    infos = chunks(100) + chunks(1, B)
    bucket.update(dict.fromkeys(map(name_of, infos[:100]), bytes(FOOTPRINT)))
    rows = [(objects.id_of(objects.place(info)), 50.0) for info in infos[::2]]
    note = np.array(rows, uses.USE).tobytes()
    bucket.put(old_note := uses.NOTES + "0" * 32, note + xxh3_64_digest(note))
    bucket.ahead_seconds, tier = 10.0, daemon()
    assert tier.collect(0.0, None, (), **PERIOD, most_ranges=1).ranges == 1
    assert bucket.calls["listed"] <= RANGE + 3 and old_note in bucket
    tier.collect(0.0, None, (), **PERIOD)
    assert tier.used_bytes == 100 * FOOTPRINT and old_note not in bucket

    bucket.put(name_of(infos[100]), bytes(FOOTPRINT))
    tier.collect(60.0, 20.0, ())
    assert held(bucket) == set(map(name_of, infos[::2]))
    assert tier.used_bytes == 51 * FOOTPRINT


def test_daemons_share_a_sweep_and_miss_no_object(bucket, monkeypatch):
    monkeypatch.setattr(sweep, "SLICE_OBJECTS", 500)
    rng = random.Random(0)
    names = sorted(f"sessions/{rng.randbytes(32).hex()}/head" for _ in range(3000))
    bucket.update(dict.fromkeys(names, b""))
    sweeps = [sweep.Sweep(bucket, "idle-1", "sessions/", daemon) for daemon in (1, 2, 3)]
    for bucket.ahead_seconds in (0.0, 3601.0):
        parts = list(filter(None, (one.take(3600.0) for one in sweeps * 5)))
        slices = [[name for name in names if low < name < high] for low, high in parts]
        assert [name for found in slices for name in found] == names
        assert max(map(len, slices)) < 700
    restarted = [sweep.Sweep(bucket, "idle-1", "sessions/", daemon) for daemon in (1, 2, 3)]
    assert any(one.take(3600.0) for one in restarted)
