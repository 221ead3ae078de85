"""A prefix of an S3 bucket. Calls block, are bounded in time, and are safe from any thread."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from kvtier.core.errors import StartupError
from kvtier.tiers.base import Buffers
from kvtier.tiers.bucket.body import Body
from kvtier.tiers.bucket.cleaner import ADVICE, Cleaner
from kvtier.tiers.bucket.connection import S3Caller, S3Client
from kvtier.tiers.bucket.deletes import DeleteTarget, delete, refusal
from kvtier.tiers.bucket.errors import LOCKED, BucketError, ObjectMissing, PreconditionFailed
from kvtier.tiers.bucket.retries import RetryPolicy
from kvtier.tiers.bucket.sweep import Sweep
from kvtier.tiers.bucket.versions import NULL, Versions, probe_name
from kvtier.tiers.buffers import total_bytes, window

_PIECE_BYTES = 2**20
"""Copied with the GIL held, so it stays small."""
_MAX_OBJECT_BYTES = 2**46


class Listed(NamedTuple):
    key: str
    size_bytes: int
    modified_at: float
    etag: str


class Fetched(NamedTuple):
    size_bytes: int
    """How many bytes were read."""
    etag: str


class Bucket:
    """Keys are relative to the prefix. Every failure of a call is a `BucketError`.

    Where the bucket keeps versions, those that a write or a delete leaves are removed soon after.
    """

    def __init__(
        self, url: str, endpoint: str | None = None, *, policy: RetryPolicy | None = None
    ) -> None:
        self._policy = policy = policy or RetryPolicy()
        self._client = client = S3Client(url, endpoint, policy)
        self.url, self.clock = client.url, client.clock
        self.identity = f"{self.url} {endpoint or ''}".rstrip()
        """Tells it from a bucket of the same name in another store."""
        self._connection = S3Caller(client, policy, logs_refusals=True)
        self._at, self._call = self._connection.at, self._connection.call
        self.breaker = self._connection.retries.breaker
        # Apart, so that keys without a right to versions do not pause the other calls.
        versions = Versions(S3Caller(client, policy, logs_refusals=False))
        sweep = Sweep(self, "versions", None, secrets.randbits(63) + 1)
        self._cleaner = Cleaner(versions, sweep, policy)

    @property
    def problem(self) -> str:
        """Why deleted objects stay in the bucket as old versions, while they do."""
        return self._cleaner.problem

    def check(self) -> bool:
        """Raise `StartupError` for a wrong bucket or key. False if the endpoint did not answer."""
        outage = self._client.outage
        outage.is_muted = True
        try:
            self._check()
        except BucketError as error:
            if not error.is_transient or error.code == "SSLError":
                raise StartupError(f"{error}; {error.advice}") from None
            reason = str(error)
        else:
            return True
        finally:
            outage.is_muted = False
        outage.failed(reason)
        return False

    def _check(self) -> None:
        # Without the right to list, a missing object would look like a refusal.
        self._call("listing", "", lambda: self._list_page("", {"MaxKeys": 1}))
        lock = self._setting("get_object_lock_configuration").get("ObjectLockConfiguration", {})
        if lock.get("Rule", {}).get("DefaultRetention"):
            raise StartupError(f"{self.url}: {LOCKED}")
        probe = probe_name()
        self.put(probe, b"")
        try:
            self.exists(probe)
            self._check_conditions(probe)
        finally:
            self.delete([probe])
        if self._cleaner.is_started or self._setting("get_bucket_versioning").get("Status"):
            self._check_versions(probe)

    def _setting(self, call: str) -> Any:
        """Empty if the keys may not ask. The answers to writes and deletes tell it too."""
        with suppress(Exception):
            return getattr(self._client.s3, call)(Bucket=self._client.name)
        return {}

    def _check_versions(self, probe: str) -> None:
        self._cleaner.start()
        # Not the cleaner's connection, which the same refusals may have paused by now.
        versions = Versions(self._connection)
        try:
            if versions.clear([versions.of(probe)]).refused:
                raise refusal(self.url, 1)
        except BucketError as error:
            if error.is_transient:
                raise
            if not self._cleaner.is_needless(error):
                raise StartupError(f"{error}; {ADVICE}") from None

    def _check_conditions(self, key: str) -> None:
        for if_absent, if_match in ((True, None), (False, f'"{"0" * 32}"')):
            with suppress(PreconditionFailed):
                self.put(key, b"must fail", if_absent=if_absent, if_match=if_match)
                raise StartupError(
                    f"{self.url} ignores conditional writes, so daemons would overwrite each "
                    "other's histories; upgrade the store, or choose another with s3_endpoint"
                )

    def exists(self, key: str) -> bool:
        try:
            self._call("finding", key, lambda: self._client.s3.head_object(**self._at(key)))
        except ObjectMissing:
            return False
        return True

    def get(self, key: str, max_bytes: int = 2**30) -> tuple[bytes, str]:
        """A whole object and its ETag, or `ObjectMissing`."""

        def attempt() -> tuple[bytes, str]:
            response = self._client.s3.get_object(**self._at(key))
            return b"".join(self._pieces(response, max_bytes)), response["ETag"]

        return self._call("reading", key, attempt)

    def get_into(self, key: str, into: Buffers, start: int = 0) -> Fetched:
        """Fill `into` from byte `start`, as far as the object reaches, or `ObjectMissing`."""
        size_bytes = total_bytes(into)

        def attempt() -> Fetched:
            span = f"bytes={start}-{start + size_bytes - 1}"
            response = self._client.s3.get_object(**self._at(key), Range=span)
            if start and not response.get("ContentRange", "").startswith(f"bytes {start}-"):
                response["Body"].close()
                raise BucketError(
                    f"{self.url} does not honour ranges", "NoRanges", is_transient=False
                )
            at = 0
            for piece in self._pieces(response, size_bytes):
                data = memoryview(piece)
                for target in window(into, at, at + len(piece)):
                    target[:], data = data[: len(target)], data[len(target) :]
                at += len(piece)
            return Fetched(at, response.get("ETag", ""))

        try:
            return self._call("reading", key, attempt)
        except BucketError as error:
            if error.status != 416:
                raise
            return Fetched(0, "")

    def _pieces(self, response: dict[str, Any], max_bytes: int) -> Iterator[bytes]:
        """botocore raises if the body ends short of its stated length."""
        began, count = time.monotonic(), 0
        with closing(response["Body"]) as body:
            while piece := body.read(_PIECE_BYTES):
                count += len(piece)
                if count > max_bytes:
                    raise BucketError(
                        f"{self.url} sent more than {max_bytes} bytes",
                        "TooLong",
                        is_transient=False,
                    )
                due_seconds = count / self._policy.slowest_bytes_per_second
                if time.monotonic() - began > due_seconds + self._policy.read_seconds:
                    raise TimeoutError
                yield piece

    def put(
        self,
        key: str,
        data: bytes | Buffers,
        *,
        if_absent: bool = False,
        if_match: str | None = None,
    ) -> str:
        """Returns the new ETag. Raises `PreconditionFailed` if a given condition does not hold."""
        buffers = [memoryview(data)] if isinstance(data, bytes) else data
        conditions = {"IfNoneMatch": "*"} if if_absent else {}
        if if_match is not None:
            conditions["IfMatch"] = if_match
        attempts = 0

        def attempt() -> str:
            nonlocal attempts
            attempts += 1
            body = data if isinstance(data, bytes) else Body(buffers)
            response = self._client.s3.put_object(**self._at(key), Body=body, **conditions)
            if response.get("VersionId", NULL) != NULL:
                self._cleaner.start()
            return str(response["ETag"])

        try:
            return self._call("writing", key, attempt)
        except BucketError as error:
            lost = isinstance(error, PreconditionFailed | ObjectMissing) or error.status == 409
            if not (conditions and lost):
                raise
            failure = PreconditionFailed(str(error), error.code, error.status, is_transient=False)
        finally:
            if not if_absent:
                self._cleaner.add([key])
        # An attempt whose answer went missing may be the very write that this one lost to.
        if attempts > 1:
            with suppress(ObjectMissing):
                found, etag = self.get(key)
                if found == b"".join(buffers):
                    return etag
        raise failure

    def delete(self, keys: Sequence[str]) -> None:
        """Absent keys are ignored."""
        try:
            has_marker, refused = delete(self._connection, [DeleteTarget(key) for key in keys])
            if has_marker:
                self._cleaner.has_seen_marker = True
                self._cleaner.start()
        finally:
            self._cleaner.add(keys)
        if refused:
            raise refusal(self.url, len(refused))

    def list(self, prefix: str = "", after: str = "") -> Iterator[Listed]:
        """The objects whose keys start with `prefix` and follow `after`, a page at a time."""
        position = {"StartAfter": self._client.prefix + after} if after else {}

        def attempt() -> tuple[Sequence[Listed], str]:
            page = self._list_page(prefix, position)
            items = [
                Listed(
                    item["Key"].removeprefix(self._client.prefix),
                    item["Size"],
                    item["LastModified"].timestamp(),
                    item["ETag"],
                )
                for item in page.get("Contents", [])
            ]
            # Any other XML would pass for an empty listing.
            token = page["NextContinuationToken"] if page["IsTruncated"] else ""
            is_stuck = page["IsTruncated"] and token in ("", position.get("ContinuationToken"))
            if is_stuck or not all(0 <= item.size_bytes < _MAX_OBJECT_BYTES for item in items):
                raise BucketError(f"the listing of {self.url}{prefix} is unsound", "Malformed")
            return items, token

        while True:
            items, token = self._call("listing", prefix, attempt)
            yield from items
            if not token:
                return
            position = {"ContinuationToken": token}

    def _list_page(self, prefix: str, more: dict[str, Any]) -> Any:
        client = self._client
        return client.s3.list_objects_v2(Bucket=client.name, Prefix=client.prefix + prefix, **more)

    def close(self) -> None:
        self._cleaner.close()
        self._client.close()
