from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from kvtier.core.errors import StartupError
from kvtier.tiers.bucket import Bucket
from kvtier.tiers.s3 import S3Tier
from tests.support.daemon import wait_until
from tests.support.s3 import fresh_url
from tests.tiers.contract import CAPACITY_BYTES, MIB, Contract
from tests.tiers.s3_contract import BucketContract, SharingContract
from tests.tiers.versions_contract import CHUNK, HEAD, VersionsContract, wait_for


class TestContract(Contract):
    @pytest.fixture
    def tier(self, bucket):
        with closing(S3Tier(bucket, CAPACITY_BYTES, part_bytes=MIB)) as tier:
            yield tier


class TestBucket(BucketContract):
    def test_lists_and_deletes_pass_1000_keys(self, bucket):
        keys = [f"many/{n:04}" for n in range(1003)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda key: bucket.put(key, b"x"), [*keys, "other"]))
        assert [(item.key, item.size_bytes) for item in bucket.list("many/")] == [
            (key, 1) for key in keys
        ]
        bucket.delete([*keys, "absent"])
        assert [item.key for item in bucket.list()] == ["other"]


class TestSharing(SharingContract):
    pass


class TestVersions(VersionsContract):
    """moto forgets old versions once versioning is suspended, so these run only here."""

    def test_suspended_versioning_keeps_nothing_either(self, own, connect):
        for key in (HEAD, CHUNK):
            own.put(key, b"before versioning")
        own.set_versioning("Enabled")
        for key in (HEAD, CHUNK, "epochs"):
            own.put(key, b"enabled")
        own.set_versioning("Suspended")
        bucket = connect()
        assert bucket.check()
        bucket.put("epochs", b"suspended")
        bucket.delete([CHUNK])
        wait_for(own, {HEAD: [b"enabled"], "epochs": [b"suspended"]})

    def test_a_write_during_the_removal_of_a_null_version_stands(self, own, connect, proxy):
        own.put(HEAD, b"before versioning")
        own.set_versioning("Enabled")
        own.put(HEAD, b"enabled")
        own.set_versioning("Suspended")
        written = []

        def write_first(method, path, body):
            if method != "GET" and HEAD in path + body.decode() and not written:
                written.append(own.put(HEAD, b"latest"))

        proxy.stand_in = write_first
        assert connect().check()
        wait_for(own, {HEAD: [b"latest"]})

    def test_an_object_with_more_than_a_page_of_versions(self, own, connect):
        own.set_versioning("Enabled")
        for _ in range(1010):
            own.put(HEAD, b"old")
        own.delete(HEAD)
        assert connect().check()
        wait_until(lambda: "Versions" not in own.s3.list_object_versions(Bucket=own.name), 120)
        wait_for(own, {})


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_a_wrong_key_is_named_but_not_shown(endpoint, monkeypatch, variable):
    monkeypatch.setenv(variable, "mistyped")
    bucket = Bucket(fresh_url(), endpoint)
    with closing(bucket), pytest.raises(StartupError, match=variable) as caught:
        bucket.check()
    assert "mistyped" not in str(caught.value)
