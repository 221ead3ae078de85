"""Deletes objects or their versions, in batches where the store takes those."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from kvtier.tiers.bucket.connection import S3Caller
from kvtier.tiers.bucket.errors import BucketError, ObjectMissing, plain_code

_BATCH = 1000
_ABSENT = ("NoSuchKey", "NoSuchVersion")


class DeleteTarget(NamedTuple):
    key: str
    version: str = ""
    """Without one, a bucket that keeps versions only hides the object behind a delete marker."""


class Deleted(NamedTuple):
    has_marker: bool
    """Whether an answer spoke of a delete marker."""
    refused: set[str]
    """The keys that the store would not delete. The others are gone all the same."""


def refusal(url: str, count: int) -> BucketError:
    message = f"deleting {count} objects from {url} failed: AccessDenied"
    return BucketError(message, "AccessDenied", 200, is_transient=False)


def delete(connection: S3Caller, targets: Sequence[DeleteTarget]) -> Deleted:
    """Absent ones are ignored."""
    has_marker, refused = False, set[str]()
    for at in range(0, len(targets), _BATCH):
        batch = targets[at : at + _BATCH]
        try:
            has_marker |= _delete_batch(connection, batch, refused)
        except BucketError as error:
            # This call always carries a checksum, of a kind that some stores refuse.
            if error.status not in (400, 501):
                raise
            for target in batch:
                has_marker |= _delete_one(connection, target)
    return Deleted(has_marker, refused)


def _fields(connection: S3Caller, target: DeleteTarget) -> dict[str, str]:
    version = {"VersionId": target.version} if target.version else {}
    return {"Key": connection.prefix + target.key, **version}


def _delete_batch(connection: S3Caller, targets: Sequence[DeleteTarget], refused: set[str]) -> bool:
    left = [_fields(connection, target) for target in targets]

    def attempt() -> bool:
        answer = connection.s3.delete_objects(Bucket=connection.name, Delete={"Objects": left})
        errors = []
        for item in answer.get("Errors", []):
            if item.get("Code") == "AccessDenied":
                refused.add(item["Key"].removeprefix(connection.prefix))
            elif item.get("Code") not in _ABSENT:
                errors.append(item)
        if errors:
            failed = {item.get("Key") for item in errors}
            left[:] = [fields for fields in left if fields["Key"] in failed] or left
            code = plain_code(errors[0].get("Code"))
            message = f"deleting {len(left)} objects from {connection.url} failed: {code}"
            raise BucketError(message, code, 200)
        return any(item.get("DeleteMarker") for item in answer.get("Deleted", []))

    return connection.call("deleting from", "", attempt)


def _delete_one(connection: S3Caller, target: DeleteTarget) -> bool:
    request = {"Bucket": connection.name, **_fields(connection, target)}
    with suppress(ObjectMissing):
        answer = connection.call(
            "deleting", target.key, lambda: connection.s3.delete_object(**request)
        )
        return bool(answer.get("DeleteMarker"))
    return False
