"""Removes what a versioned bucket keeps of deleted and overwritten objects. Calls block.

Other daemons write and clean at the same time. That is safe because a live version is never
removed, and a delete marker only after all that it hides.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import NamedTuple

from kvtier.tiers.bucket.connection import S3Caller
from kvtier.tiers.bucket.deletes import DeleteTarget, delete
from kvtier.tiers.bucket.errors import ObjectMissing, PreconditionFailed

NULL = "null"
"""The id of what was written before versioning was enabled, or while it was suspended."""


class ObjectVersion(NamedTuple):
    key: str
    id: str
    is_latest: bool
    is_marker: bool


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

    def of(self, key: str) -> list[ObjectVersion]:
        """A key comes before all others that start with it."""
        first = next(self.by_key(key), [])
        return list(takewhile(lambda version: version.key == key, first))

    def by_key(self, prefix: str) -> Iterator[list[ObjectVersion]]:
        """All versions of each key. The page after them is read before they are given out."""
        for _, versions in groupby(self._listing(prefix), lambda version: version.key):
            yield list(versions)

    def _listing(self, prefix: str) -> Iterator[ObjectVersion]:
        connection = self._connection
        position: dict[str, str] = {}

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

    def clear(self, objects: Sequence[Sequence[ObjectVersion]]) -> Uncleared:
        """Leave only the live version of each object."""
        old, markers, changed = [], [], []
        is_enabled: bool | None = None
        for versions in filter(None, objects):
            if (latest := self._latest(versions)) is None:
                changed.append(versions[0].key)
                continue
            ids = {version.id for version in versions} - {latest.id}
            if NULL in ids and not latest.is_marker:
                is_enabled = self._is_enabled() if is_enabled is None else is_enabled
                if not is_enabled:
                    # Any write now takes that id, so a delete by it might hit a live object.
                    self._rewrite(latest.key)
                    changed.append(latest.key)
                    continue
            old += [DeleteTarget(latest.key, version) for version in ids]
            if latest.is_marker:
                markers.append(DeleteTarget(latest.key, latest.id))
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
