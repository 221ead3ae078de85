import logging
import time
import traceback
from contextlib import closing
from dataclasses import replace

import pytest

from kvtier.core.errors import StartupError
from kvtier.tiers.base import ChunkLost, TierError
from kvtier.tiers.bucket import Bucket, BucketError, PreconditionFailed, RetryPolicy, parse_url
from kvtier.tiers.s3 import S3Tier
from kvtier.tiers.s3.objects import CHUNKS
from tests.support.s3 import FaultyProxy, fresh_url
from tests.tiers.contract import KIB, MIB, chunk, is_exact, is_lost, read, write
from tests.tiers.s3_contract import BucketContract, SharingContract, chain

RETRY_POLICY = RetryPolicy(backoff_seconds=0.001, retry_seconds=60, breaker_seconds=0)


class TestBucket(BucketContract):
    pass


class TestSharing(SharingContract):
    pass


@pytest.fixture
def proxy(endpoint):
    with FaultyProxy(endpoint) as proxy:
        yield proxy


@pytest.fixture
def tier(proxy):
    bucket = Bucket(fresh_url(), proxy.endpoint, policy=RETRY_POLICY)
    with closing(bucket), closing(S3Tier(bucket, 64 * MIB, part_bytes=MIB)) as tier:
        yield tier


@pytest.mark.parametrize("fault", ["503", "hang up", "lost answer", "short body"])
def test_a_passing_fault_is_retried(tier, proxy, fault):
    info = chunk("a", 100 * KIB)
    write(tier, chunk("takes a grant", KIB))
    proxy.requests.clear()
    proxy.fail(fault, times=2)
    write(tier, info)
    proxy.fail(fault, times=2)
    assert is_exact(tier, info)
    # An upload's answer has no body to cut. Any further request would be a fault not asked for.
    methods = ["PUT"] * (1 if fault == "short body" else 3) + ["GET"] * 3
    assert [method for method, _ in proxy.requests] == methods


@pytest.mark.parametrize("fault", ["503", "403", "hang up", "short body"])
def test_an_outage_is_an_error_that_loses_no_chunk(tier, proxy, fault):
    info = chunk("a", 100 * KIB)
    write(tier, info)
    proxy.fail(fault)
    calls = [lambda: read(tier, info), lambda: tier.collect(2.0, None, ())]
    if fault != "short body":
        calls += [lambda: tier.find([info]), lambda: write(tier, chunk("b", KIB))]
    for call in calls:
        before = len(proxy.requests)
        with pytest.raises(TierError) as caught:
            call()
        assert not isinstance(caught.value, ChunkLost)
        assert len(proxy.requests) - before <= RETRY_POLICY.attempts + 1
    proxy.heal()
    assert is_exact(tier, info)
    assert tier.used_bytes == tier.footprint(info.size_bytes)


def _listing(item="", end="<IsTruncated>false</IsTruncated>"):
    return f"<ListBucketResult>{item and f'<Contents>{item}</Contents>'}{end}</ListBucketResult>"


_ITEM = "<Key>a</Key><ETag>e</ETag><Size>{}</Size><LastModified>{}</LastModified>"
_TIME = "2026-01-01T00:00:00Z"
_MORE = "<IsTruncated>true</IsTruncated>"


@pytest.mark.parametrize(
    "body",
    [
        "",
        "not XML",
        "<html><body>Please log in</body></html>",
        _listing("<Key>a</Key>"),
        _listing(_ITEM.format("many", _TIME)),
        _listing(_ITEM.format(10**30, _TIME)),
        _listing(_ITEM.format(1, "yesterday")),
        _listing(end=_MORE),
        _listing(end=_MORE + "<NextContinuationToken>same</NextContinuationToken>"),
    ],
)
def test_an_odd_listing_is_a_failure_and_not_an_empty_bucket(tier, proxy, body):
    proxy.stand_in = lambda *_: (200, {}, body.encode())
    with pytest.raises(BucketError):
        list(tier.bucket.list())


@pytest.mark.parametrize(
    "answer",
    [
        (200, {"last-modified": "yesterday", "etag": "e"}, b""),
        (301, {}, b""),
        (500, {}, b"\xff\x00"),
        (400, {}, b"<Error><Code><a/></Code></Error>"),
    ],
)
def test_any_odd_answer_is_a_bucket_error(tier, proxy, answer):
    proxy.stand_in = lambda *_: answer
    for call in (tier.bucket.get, tier.bucket.exists, lambda key: list(tier.bucket.list(key))):
        with pytest.raises(BucketError) as caught:
            call("a")
        assert type(caught.value) is BucketError


def test_a_byte_flipped_on_the_way_is_caught(tier, proxy):
    info = chunk("a", 100 * KIB)
    write(tier, info)
    proxy.fail("flipped byte")
    assert is_lost(tier, info)


def test_silence_times_out_and_then_calls_fail_without_being_sent(proxy, caplog):
    policy = replace(RETRY_POLICY, read_seconds=0.1, breaker_failures=3, breaker_seconds=600)
    proxy.fail("silence")
    with closing(Bucket(fresh_url(), proxy.endpoint, policy=policy)) as bucket:
        with pytest.raises(BucketError, match="ReadTimeout"):
            bucket.get("a")
        assert bucket.breaker.state == "open"
        proxy.heal()
        with pytest.raises(BucketError, match=r"not tried.*ReadTimeout"):
            bucket.put("a", b"")
    assert "PUT" not in [method for method, _ in proxy.requests]
    assert len(caplog.records) == 1


def test_errors_for_single_keys_are_retried_and_then_left_to_a_collection(tier, proxy):
    infos = chain("a", 2)
    write(tier, *infos)
    proxy.fail("key errors", times=2)
    tier.delete([infos[1].key])
    assert is_lost(tier, infos[1])
    proxy.fail("key errors")
    with pytest.raises(TierError, match="InternalError"):
        tier.delete([infos[0].key])
    proxy.heal()
    assert tier.find(infos) == [False, False]
    assert tier.collect(2.0, None, ()).chunks == 1


def test_a_store_without_batch_deletes_gets_single_ones(tier, proxy):
    infos = chain("a", 2)
    write(tier, *infos)
    proxy.fail("501", methods=["POST"])
    tier.delete([info.key for info in infos])
    assert list(tier.bucket.list(CHUNKS)) == []


def test_a_conditional_write_does_not_lose_to_its_own_first_attempt(tier, proxy):
    proxy.fail("lost answer", times=1)
    etag = tier.bucket.put("a", b"ours", if_absent=True)
    assert tier.bucket.get("a") == (b"ours", etag)
    proxy.fail("lost answer", times=1)
    with pytest.raises(PreconditionFailed):
        tier.bucket.put("a", b"theirs", if_absent=True)
    proxy.fail("409", methods=["PUT"])
    with pytest.raises(PreconditionFailed):
        tier.bucket.put("a", b"theirs", if_match=etag)


def test_uses_outlast_an_outage(tier, proxy):
    write(tier, chunk("a", KIB), used_at=time.time() + 1000)
    proxy.fail("503")
    with pytest.raises(TierError):
        tier.collect(0.0, None, ())
    proxy.heal()
    assert tier.collect(time.time() + 1000, 500.0, ()).chunks == 0


def test_large_reads_are_ranged_and_only_a_collection_lists(tier, proxy):
    info = chunk("a", 4 * MIB)
    write(tier, info)
    proxy.requests.clear()
    assert tier.find([info]) == [True] and is_exact(tier, info)
    tier.touch([info.key], 2.0)
    tier.delete([info.key])
    gets = [path for method, path in proxy.requests if method == "GET"]
    assert len(gets) > 1 and all(info.key.hex() in path for path in gets)


def test_an_endpoint_that_is_down_at_start_is_not_fatal(tier, proxy):
    proxy.fail("hang up")
    assert not tier.bucket.check()
    proxy.heal()
    assert tier.bucket.check()


@pytest.mark.parametrize("method", ["GET", "PUT", "HEAD", "POST"])
def test_a_missing_right_stops_the_start_and_shows_no_secret(proxy, monkeypatch, caplog, method):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "hush-hush")
    caplog.set_level(logging.DEBUG)
    proxy.fail("403", methods=[method])
    bucket = Bucket(fresh_url(), proxy.endpoint)
    with closing(bucket), pytest.raises(StartupError, match="AWS_ACCESS_KEY_ID") as caught:
        bucket.check()
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert "hush-hush" not in shown + bucket.breaker.last_failure


def test_missing_credentials_are_named(endpoint, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(StartupError, match="AWS_SECRET_ACCESS_KEY"):
        Bucket(fresh_url(), endpoint).check()


def test_urls():
    assert parse_url("s3://abc") == parse_url("s3://abc/") == ("abc", "")
    assert parse_url("s3://abc/x/y") == parse_url("s3://abc/x/y/") == ("abc", "x/y/")


@pytest.mark.parametrize(
    ("url", "endpoint", "setting"),
    [
        ("bucket/prefix", "http://127.0.0.1", "s3:"),
        ("s3:///prefix", "http://127.0.0.1", "s3:"),
        ("s3://abc/../x", "http://127.0.0.1", "s3:"),
        ("s3://id:hush@abc/x", "http://127.0.0.1", "s3:"),
        ("s3://abc--use1-az4--x-s3/kv", "http://127.0.0.1", "s3: .*S3 Express directory bucket"),
        ("s3://abc", "127.0.0.1:9000", "s3_endpoint:"),
        ("s3://abc", "http://127.0.0.1:port", "s3_endpoint:"),
        ("s3://abc", "http://id:hush@127.0.0.1", "s3_endpoint:"),
    ],
)
def test_a_bad_setting_is_named(url, endpoint, setting):
    with pytest.raises(StartupError, match=setting) as caught:
        Bucket(url, endpoint)
    assert "hush" not in str(caught.value)
