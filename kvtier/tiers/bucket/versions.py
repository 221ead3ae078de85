"""Removes what a versioned bucket keeps of deleted and overwritten objects. Calls block.

Other daemons write and clean at the same time. That is safe because only what is older than the
latest version is removed, and a delete marker only after all that it hides. "Not the latest" does
not prove "older": SeaweedFS lists a write that lands during the listing as just that.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import groupby, takewhile
from typing import NamedTuple

from kvtier.tiers.bucket.connection import S3Caller
from kvtier.tiers.bucket.deletes import DeleteTarget, delete
from kvtier.tiers.bucket.errors import BucketError, ObjectMissing, PreconditionFailed

NULL = "null"
"""The id of what was written before versioning was enabled, or while it was suspended."""


class ObjectVersion(NamedTuple):
    key: str
    id: str
    is_latest: bool
    is_marker: bool
    modified_at: datetime


class ObjectVersions(NamedTuple):
    key: str
    latest: ObjectVersion | None
    """None if the listing does not tell."""
    older: set[str]
    maybe_newer: set[str]


class Uncleared(NamedTuple):
    """The keys that still have old versions."""

    changed: list[str]
    """Another try will clear these."""
    refused: set[str]


def probe_name() -> str:
    return f"probe-{uuid.uuid4().hex}"


class Versions:
    def __init__(self, connection: S3Caller) -> None:
        self.url = connection.url
        self._connection = connection

    def of(self, key: str) -> ObjectVersions | None:
        """None if nothing is left of the object."""
        if not (versions := self._listed(key)):
            return None
        if (latest := self._latest(versions)) is None:
            return ObjectVersions(key, None, set(), set())
        others = [version for version in versions if version.id != latest.id]
        maybe_newer = {one.id for one in others if one.modified_at >= latest.modified_at}
        if maybe_newer:
            maybe_newer -= self._older_than(latest)
        return ObjectVersions(key, latest, {one.id for one in others} - maybe_newer, maybe_newer)

    def _listed(self, key: str, **position: str) -> list[ObjectVersion]:
        """A key comes before all others that start with it."""
        return list(takewhile(lambda version: version.key == key, self._listing(key, **position)))

    def _older_than(self, version: ObjectVersion) -> set[str]:
        """Dates are in whole seconds, but a listing goes on from a version to the older ones."""
        marker = self._connection.prefix + version.key
        try:
            older = self._listed(version.key, KeyMarker=marker, VersionIdMarker=version.id)
        except BucketError as error:
            if error.status not in (400, 404):
                raise
            return set()  # Another daemon has removed that version since.
        return {one.id for one in older}

    def by_key(self, prefix: str) -> Iterator[list[ObjectVersion]]:
        """All versions of each key. The page after them is read before they are given out."""
        for _, versions in groupby(self._listing(prefix), lambda version: version.key):
            yield list(versions)

    def _listing(self, prefix: str, **position: str) -> Iterator[ObjectVersion]:
        connection = self._connection

        def attempt() -> tuple[list[ObjectVersion], dict[str, str]]:
            page = connection.s3.list_object_versions(
                Bucket=connection.name, Prefix=connection.prefix + prefix, **position
            )
            found = [
                ObjectVersion(
                    item["Key"].removeprefix(connection.prefix),
                    item["VersionId"] or NULL,
                    item["IsLatest"],
                    kind == "DeleteMarkers",
                    item["LastModified"],
                )
                for kind in ("Versions", "DeleteMarkers")
                for item in page.get(kind, [])
            ]
            if not page["IsTruncated"]:
                return found, {}
            following = {"KeyMarker": page["NextKeyMarker"]}
            if version := page.get("NextVersionIdMarker"):
                following["VersionIdMarker"] = version
            if following == position:
                raise KeyError("a new NextKeyMarker")
            return found, following

        while True:
            found, position = connection.call("listing the versions of", prefix, attempt)
            yield from sorted(found)
            if not position:
                return

    def clear(self, objects: Sequence[ObjectVersions | None]) -> Uncleared:
        """Leave only the live version of each object."""
        old, markers, changed = [], [], []
        is_enabled = cache(self._is_enabled)
        for key, latest, older, maybe_newer in filter(None, objects):
            if latest is None:
                changed.append(key)
                continue
            if NULL in older and not latest.is_marker and not is_enabled():
                # Any write now takes that id, so a delete by it might hit a live object.
                self._rewrite(key)
                changed.append(key)
                continue
            if maybe_newer and latest.id == NULL and not is_enabled():
                # SeaweedFS lists the null version last, but no write now makes any other.
                older, maybe_newer = older | maybe_newer, set()
            old += [DeleteTarget(key, version) for version in older]
            if latest.is_marker and maybe_newer:
                changed.append(key)
            elif latest.is_marker:
                markers.append(DeleteTarget(key, latest.id))
        refused = delete(self._connection, old).refused
        bare = [marker for marker in markers if marker.key not in refused]
        return Uncleared(changed, refused | delete(self._connection, bare).refused)

    def _latest(self, versions: Sequence[ObjectVersion]) -> ObjectVersion | None:
        latest = [version for version in versions if version.is_latest]
        if len(latest) > 1:
            # SeaweedFS calls a null version the latest even if it is not.
            connection, key = self._connection, versions[0].key
            try:
                answer = connection.call(
                    "finding", key, lambda: connection.s3.head_object(**connection.at(key))
                )
                latest = [one for one in latest if one.id == answer.get("VersionId", NULL)]
            except ObjectMissing:
                latest = [one for one in latest if one.is_marker]
        return latest[0] if len(latest) == 1 else None

    def _is_enabled(self) -> bool:
        """A write tells it, and takes no further right."""
        connection, key = self._connection, probe_name()
        answer = connection.call(
            "writing", key, lambda: connection.s3.put_object(**connection.at(key), Body=b"")
        )
        version: str = answer.get("VersionId", NULL)
        delete(connection, [DeleteTarget(key, version)])
        return version != NULL

    def _rewrite(self, key: str) -> None:
        """With versioning suspended, this puts the live bytes in place of the null version."""
        connection, at = self._connection, self._connection.at(key)

        def attempt() -> None:
            answer = connection.s3.get_object(**at)
            connection.s3.put_object(**at, Body=answer["Body"].read(), IfMatch=answer["ETag"])

        with suppress(ObjectMissing, PreconditionFailed):
            connection.call("rewriting", key, attempt)
