"""Daemons whose temporary keys expire, and daemons on a bucket that keeps versions."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from kvtier.core.errors import StartupError
from kvtier.memory.tokens import pack_tokens
from kvtier.tiers.bucket import Bucket, BucketError, RetryPolicy
from tests.support import s3
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, restore, save, tokens_for


@pytest.fixture
def aws_folder(monkeypatch, tmp_path):
    """boto3 looks for keys only here, in this process and in the daemons that it starts."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path


def replace_file(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def keys_for(minutes):
    """botocore asks again at each call for keys that have under ten minutes left."""
    expiration = datetime.now(UTC) + timedelta(minutes=minutes)
    keys = {"Version": 1, "AccessKeyId": s3.ACCESS_KEY, "SecretAccessKey": s3.SECRET_KEY}
    return json.dumps(keys | {"Expiration": expiration.isoformat()})


@pytest.fixture
def keys(aws_folder):
    """The file that a credential_process prints."""
    path = aws_folder / "keys"
    (aws_folder / "config").write_text(f"[default]\ncredential_process = cat {path}\n")
    replace_file(path, keys_for(5))
    return path


def test_a_daemon_outlives_its_keys_and_catches_up_with_new_ones(keys, node):
    daemon, tokens = node(s3_poll="0.1s", policy="lru"), tokens_for(1, 600)
    cache = daemon.cache(SPEC)
    save(cache, "deleted", [1, 2, 3], wait_for_s3=True)
    replace_file(keys, keys_for(-1))
    wait_until(lambda: "ExpiredCredentials" in str(daemon.status()))
    save(cache, "chat", tokens)
    assert cache.delete("deleted")
    assert restore(cache, "chat", tokens).by_tier == {"host": 600}

    replace_file(keys, keys_for(60))
    wait_until(lambda: not daemon.status()["history"]["s3_pending"], 60)
    wait_until(lambda: not daemon.status()["tiers"]["s3"]["pending_writes"], 60)
    other = node().cache(SPEC)
    assert restore(other, "chat", tokens).by_tier == {"s3": 600}
    assert not other.delete("deleted")


@pytest.mark.parametrize(
    "printed", [None, "not JSON", "[]", keys_for(5).replace('"20', '"soon'), keys_for(-1)],
    ids=["fails", "not JSON", "no object", "no date", "expired"],
)  # fmt: skip
def test_any_failure_of_the_source_of_keys_passes(keys, endpoint, printed, caplog):
    policy = RetryPolicy(backoff_seconds=0.001, breaker_seconds=0)
    with closing(Bucket(s3.fresh_url(), endpoint, policy=policy)) as bucket:
        keys.unlink() if printed is None else replace_file(keys, printed)
        with pytest.raises(BucketError):
            bucket.put("a", b"1")
        replace_file(keys, keys_for(5))
        assert bucket.put("a", b"1")
    assert "Traceback" not in caplog.text


def test_a_source_of_keys_that_fails_at_start_is_named(keys, endpoint):
    keys.unlink()
    with pytest.raises(StartupError, match="credential_process"):
        Bucket(s3.fresh_url(), endpoint)


def test_new_keys_in_a_credentials_file_are_taken_up(aws_folder, proxy):
    def write_keys(name):
        text = f"[default]\naws_access_key_id = {name}\naws_secret_access_key = {s3.SECRET_KEY}\n"
        replace_file(aws_folder / "credentials", text)

    write_keys("old")
    proxy.expired_keys = {"old"}
    policy = RetryPolicy(breaker_seconds=0, renewal_seconds=0)
    with closing(Bucket(s3.fresh_url(), proxy.endpoint, policy=policy)) as bucket:
        for change in (lambda: None, (aws_folder / "credentials").unlink):
            change()
            with pytest.raises(BucketError, match="ExpiredToken"):
                bucket.put("a", b"1")
        write_keys(s3.ACCESS_KEY)
        with pytest.raises(BucketError, match="ExpiredToken"):
            bucket.put("a", b"1")
        assert bucket.put("a", b"1")


def test_a_versioned_bucket_keeps_nothing_of_a_deleted_conversation(node, endpoint):
    with closing(s3.client(endpoint)) as client:
        own, tokens = s3.OwnBucket(client), tokens_for(1, 2100)
        own.set_versioning("Enabled")
        daemon = node(s3=own.url, policy="lru")
        cache = daemon.cache(SPEC)
        for length in (300, 1100, 2100):
            save(cache, "chat", tokens[:length], metadata=b"my secret", wait_for_s3=True)
        daemon.flush()

        def traces():
            found = own.versions()
            data = b"".join(one or b"" for versions in found.values() for one in versions)
            return [
                b"my secret" in data,
                pack_tokens(tokens[:4]) in data or pack_tokens(tokens[1024:1028]) in data,
                any("/chunks/" in key for key in found),
            ]

        assert all(traces())
        cache.delete("chat")
        wait_until(lambda: not any(traces()), 60)
