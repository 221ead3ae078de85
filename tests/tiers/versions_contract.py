"""What must hold on every S3 server that keeps versions. It needs the `endpoint` fixture."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from kvtier.core.errors import StartupError
from kvtier.tiers.bucket import Bucket, RetryPolicy
from kvtier.tiers.bucket.connection import S3Caller, S3Client
from kvtier.tiers.bucket.versions import Versions
from tests.support import s3
from tests.support.daemon import wait_until
from tests.tiers.contract import KIB, chunk
from tests.tiers.s3_contract import name_of

HEAD = f"sessions/{'a' * 64}/head"
CHUNK = name_of(chunk("a", KIB))
RETRY_POLICY = RetryPolicy(
    read_seconds=30, backoff_seconds=0.001, breaker_seconds=0.05, cleaning_seconds=0.02
)
DENIED = s3.error_answer(403, "AccessDenied")


def wait_for(own, expected):
    with suppress(AssertionError):
        wait_until(lambda: own.versions() == expected)
    assert own.versions() == expected, own.versions()


def deny_settings(method, path, body):
    return DENIED if path.endswith(("?versioning", "?object-lock")) else None


def deny_listing(method, path, body):
    return DENIED if "?versions" in path else deny_settings(method, path, body)


def deny_removal(method, path, body):
    return DENIED if b"<VersionId>" in body else deny_settings(method, path, body)


class VersionsContract:
    @pytest.fixture
    def own(self, endpoint):
        with closing(s3.client(endpoint)) as client:
            yield s3.OwnBucket(client)

    @pytest.fixture
    def proxy(self, endpoint):
        with s3.FaultyProxy(endpoint) as proxy:
            yield proxy

    @pytest.fixture
    def connect(self, own, proxy):
        with ExitStack() as stack:
            yield lambda url=own.url: stack.enter_context(
                closing(Bucket(url, proxy.endpoint, policy=RETRY_POLICY))
            )

    @pytest.mark.parametrize("case", ["from the start", "later", "may not ask"])
    def test_only_live_objects_stay(self, own, connect, proxy, case):
        if case != "later":
            own.set_versioning("Enabled")
        if case == "may not ask":
            proxy.stand_in = deny_settings
        bucket = connect()
        assert bucket.check()
        etag = bucket.put(HEAD, b"1", if_absent=True)
        for key in (CHUNK, HEAD + "-and-more"):
            bucket.put(key, b"kv")
        own.set_versioning("Enabled")
        for data in (b"2", b"3"):
            etag = bucket.put(HEAD, data, if_match=etag)
        bucket.delete([CHUNK, "never there"])
        wait_for(own, {HEAD: [b"3"], HEAD + "-and-more": [b"kv"]})
        assert bucket.put(HEAD, b"4", if_match=etag) and bucket.put(CHUNK, b"", if_absent=True)

    def test_a_bucket_without_versions_is_never_asked_for_them(self, connect, proxy):
        bucket = connect()
        assert bucket.check()
        bucket.put(HEAD, b"2", if_match=bucket.put(HEAD, b"1"))
        bucket.delete([HEAD])
        bucket.close()
        assert not [path for _, path in proxy.requests if "?versions" in path]

    def test_versions_from_before_the_start_go_and_other_peoples_stay(self, own, connect):
        own.set_versioning("Enabled")
        live, gone = [HEAD, "epochs", "deleted/000000000001"], [CHUNK, "kv/v1/uses/" + "0" * 32]
        foreign = ["report", "epochs.txt", "sessions/notes", "kv/v1/chunks/readme", f"other/{HEAD}"]
        for key in live + gone + foreign:
            own.put(key, b"old")
            own.put(key, b"new")
        for key in gone:
            own.delete(key)
        expected = {key: [b"new"] for key in live} | {key: [b"new", b"old"] for key in foreign}
        assert connect().check()
        wait_for(own, expected)

    def test_daemons_that_write_and_clean_at_once_lose_nothing(self, own, connect):
        own.set_versioning("Enabled")
        buckets = [connect(), connect()]
        etag = buckets[0].put(HEAD, b"0")
        with ThreadPoolExecutor(1) as pool:
            checks = pool.map(Bucket.check, buckets)
            for turn in range(1, 20):
                bucket = buckets[turn % 2]
                etag = bucket.put(HEAD, b"%d" % turn, if_match=etag)
                bucket.put(CHUNK, b"kv", if_absent=True)
                bucket.delete([CHUNK])
            assert all(checks)
        wait_for(own, {HEAD: [b"19"]})

    @pytest.mark.parametrize("before", [b"before", None])
    @pytest.mark.parametrize("after", [b"after", None])
    def test_a_write_that_lands_during_a_listing_stands(self, own, before, after):
        """None is a delete. The listing has the new version, but calls the last one the latest."""

        def write(data):
            own.delete(HEAD) if data is None else own.put(HEAD, data)

        def entries(page):
            return page.get("Versions", []) + page.get("DeleteMarkers", [])

        def lag(parsed, **_):
            for item in entries(parsed):
                item["IsLatest"] = item["VersionId"] == stale

        own.set_versioning("Enabled")
        own.put(HEAD, b"old")
        write(before)
        page = own.s3.list_object_versions(Bucket=own.name)
        (stale,) = (item["VersionId"] for item in entries(page) if item["IsLatest"])
        write(after)
        with closing(S3Client(own.url, own.s3.meta.endpoint_url, RETRY_POLICY)) as client:
            client.s3.meta.events.register("after-call.s3.ListObjectVersions", lag)
            versions = Versions(S3Caller(client, RETRY_POLICY, logs_refusals=True))
            versions.clear([versions.of(HEAD)])
        assert Counter(own.versions()[HEAD]) == Counter([before, after])

    @pytest.mark.parametrize("deny", [deny_listing, deny_removal])
    def test_a_missing_right_is_named_at_start(self, own, connect, proxy, deny):
        own.set_versioning("Enabled")
        proxy.stand_in = deny
        with pytest.raises(StartupError, match="s3:ListBucketVersions and s3:DeleteObjectVersion"):
            connect().check()

    @pytest.mark.parametrize("deny", [deny_listing, deny_removal])
    def test_a_right_that_is_missing_later_is_told_and_stops_nothing(
        self, own, connect, proxy, deny
    ):
        proxy.stand_in, bucket = deny, connect()
        assert bucket.check()
        own.set_versioning("Enabled")
        bucket.put(HEAD, b"secret")
        bucket.delete([HEAD])
        wait_until(lambda: "s3:DeleteObjectVersion" in bucket.problem)
        assert not bucket.exists(HEAD) and not bucket.breaker.last_failure
        proxy.stand_in = deny_settings
        wait_for(own, {})
        wait_until(lambda: not bucket.problem)

    def test_a_legal_hold_keeps_its_object_hidden_and_holds_up_no_other(self, own, connect):
        own = s3.OwnBucket(own.s3, ObjectLockEnabledForBucket=True)
        bucket = connect(own.url)
        assert bucket.check()
        held = {"Bucket": own.name, "Key": HEAD, "VersionId": own.put(HEAD, b"held")["VersionId"]}
        own.s3.put_object_legal_hold(**held, LegalHold={"Status": "ON"})
        bucket.put(CHUNK, b"kv")
        bucket.delete([HEAD, CHUNK])
        wait_for(own, {HEAD: [b"held", None]})
        wait_until(lambda: "Object Lock" in bucket.problem)

    @pytest.mark.parametrize("may_ask", [True, False])
    def test_a_default_retention_is_refused_by_name(self, own, connect, proxy, may_ask):
        own = s3.OwnBucket(own.s3, ObjectLockEnabledForBucket=True)
        rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
        own.s3.put_object_lock_configuration(
            Bucket=own.name, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
        )
        if not may_ask:
            proxy.stand_in = deny_settings
        with pytest.raises(StartupError, match="Object Lock"):
            connect(own.url).check()
        assert not may_ask or own.versions() == {}

    def test_a_store_that_gives_version_ids_but_keeps_no_versions_works(self, connect, proxy):
        def stand_in(method, path, body):
            if method == "PUT" and "probe-" in path and not body:
                etag = proxy_free.put(path.rpartition("/")[2], b"")
                return 200, {"etag": etag, "x-amz-version-id": "1"}, b""
            return s3.error_answer(501, "NotImplemented") if "?version" in path else None

        bucket = connect()
        with closing(Bucket(bucket.url, f"http://{proxy.upstream}")) as proxy_free:
            proxy.stand_in = stand_in
            assert bucket.check() and not bucket.problem
        assert [path for _, path in proxy.requests if "?versions" in path]
