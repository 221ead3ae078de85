"""A protobuf message as a versioned, checksummed object. See docs/internals/formats.md."""

import struct
from typing import TYPE_CHECKING, TypeVar

import xxhash
from google.protobuf.message import DecodeError, Message

from kvtier.core.errors import Damaged, Error
from kvtier.core.limits import MAX_MESSAGE_BYTES
from kvtier.tiers.bucket.errors import ObjectMissing

if TYPE_CHECKING:
    from kvtier.tiers.bucket.bucket import Bucket

Record = TypeVar("Record", bound=Message)

FORMAT_VERSION = 2
_MAGIC = b"kvtierob"
_HEADER = struct.Struct("<8sI8s")


class TooNew(Error):
    """A later kvtier wrote this object. It is never overwritten."""


class DamagedObject(Damaged):
    def __init__(self, message: str, etag: str) -> None:
        super().__init__(message)
        self.etag = etag


def _checksum(name: str, body: bytes) -> bytes:
    return xxhash.xxh3_64_digest(body, seed=xxhash.xxh3_64_intdigest(name.encode()))


def seal(name: str, record: Message, version: int = 1) -> bytes:
    """An object has the first version that can read it, so that daemons can upgrade in turn."""
    body = record.SerializeToString()
    return _HEADER.pack(_MAGIC, version, _checksum(name, body)) + body


def read(bucket: "Bucket", name: str, kind: type[Record]) -> tuple[Record | None, str]:
    """The record and its ETag, or None and "" where there is no such object."""
    try:
        data, etag = bucket.get(name, MAX_MESSAGE_BYTES)
    except ObjectMissing:
        return None, ""
    magic, version, checksum = _HEADER.unpack_from(data.ljust(_HEADER.size))
    body = data[_HEADER.size :]
    if magic == _MAGIC and version > FORMAT_VERSION:
        raise TooNew(
            f"{bucket.url}{name} has format {version}, and this kvtier reads up to "
            f"{FORMAT_VERSION}. It is left as it is: upgrade kvtier"
        )
    try:
        if magic == _MAGIC and checksum == _checksum(name, body):
            return kind.FromString(body), etag
    except DecodeError:
        pass
    raise DamagedObject(f"{bucket.url}{name} is damaged, or is not kvtier's", etag)


def replace(bucket: "Bucket", name: str, record: Message, etag: str, version: int = 1) -> str:
    """Write over the object that has this ETag, or for "", where there is none."""
    return bucket.put(name, seal(name, record, version), if_absent=not etag, if_match=etag or None)
