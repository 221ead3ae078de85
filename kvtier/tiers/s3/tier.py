"""The S3 tier: one object for each chunk, in a bucket that several daemons may share."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TypeVar

from kvtier.core.chunks import ChunkInfo
from kvtier.tiers.base import Buffers, ChunkLost, StartedReads, TierError, TierFull, read_on
from kvtier.tiers.bucket import Bucket, BucketError, Fetched, ObjectMissing
from kvtier.tiers.buffers import total_bytes, window
from kvtier.tiers.codec import Codec, Compression, Specs, decode, no_specs
from kvtier.tiers.s3 import objects, uses
from kvtier.tiers.s3.census import Census, QuotaOf

PART_BYTES = 32 * 2**20
"""A larger chunk is read in ranges of about this size. Some stores read the whole object for
each range, so smaller parts pay only where one stream is slow, as on AWS."""
_READ_THREADS, _FIND_THREADS, _WRITE_THREADS = 24, 16, 8
_COLLECTED_SHARE = 0.9
"""A collection frees the rest of the quota, for the writes until the next one."""
_PUBLISH_SECONDS = 60.0
_MAX_UNDELETED = 2**18

T = TypeVar("T")
R = TypeVar("R")


class Collected(NamedTuple):
    chunks: int
    size_bytes: int
    forgotten: list[bytes]
    """Keys that this tier wrote or found, and that the bucket no longer holds."""


class _Known(NamedTuple):
    place: bytes
    counted_bytes: int
    """What it surely adds to `used_bytes`."""


class S3Tier:
    """The bucket stays the caller's, to check before this tier starts and to close after it."""

    name = "s3"

    def __init__(
        self,
        bucket: Bucket,
        size_bytes: int,
        *,
        compression: Compression = "auto",
        specs: Specs = no_specs,
        part_bytes: int = PART_BYTES,
    ) -> None:
        self.bucket = bucket
        self.capacity_bytes = size_bytes
        self.used_bytes = 0
        """What the last collection left, with this daemon's own writes and deletes since."""
        self._part_bytes = part_bytes
        self._codec = Codec(compression, specs)
        self._lock = threading.Lock()
        self._known: dict[bytes, _Known] = {}
        """A delete gives only keys, and an object's name takes more."""
        self._undeleted: set[bytes] = set()
        """Deleted keys whose names are not known, or whose delete failed. Left to `collect`."""
        self._written_bytes = 0
        self._refused_bytes = 0
        self._uses = uses.PendingUses()
        self._published_at = time.monotonic()
        self._collecting = threading.Lock()
        self._closed = False
        # Apart, so that a restore never queues behind uploads, nor a lookup behind either.
        self._chunk_readers = ThreadPoolExecutor(_READ_THREADS, "kvtier-s3-read")
        self._part_readers = ThreadPoolExecutor(_READ_THREADS, "kvtier-s3-part")
        self._finders = ThreadPoolExecutor(_FIND_THREADS, "kvtier-s3-find")
        self._writers = ThreadPoolExecutor(_WRITE_THREADS, "kvtier-s3-write")

    @property
    def wants_collection(self) -> bool:
        """Whether writes are being refused, or soon will be. Does not block."""
        nearly_full = self.used_bytes > self.capacity_bytes * (1 + _COLLECTED_SHARE) / 2
        return nearly_full or self._refused_bytes > 0

    def footprint(self, size_bytes: int) -> int:
        return objects.HEADER_BYTES + size_bytes

    def scan(self) -> Iterable[tuple[ChunkInfo, float]]:
        return ()

    def find(self, chunks: Sequence[ChunkInfo]) -> list[bool]:
        """Which of the chunks the bucket holds, whichever daemon wrote them."""

        def find_one(chunk: ChunkInfo) -> bool:
            name = objects.name(objects.place(chunk))
            if is_there := chunk.key not in self._undeleted and self.bucket.exists(name):
                self.remember(chunk)
            return is_there

        return self._each(self._finders, find_one, chunks)

    def remember(self, *chunks: ChunkInfo) -> None:
        """Learn the names of the objects, so that `delete` need not leave them to `collect`."""
        with self._lock:
            for chunk in chunks:
                self._known.setdefault(chunk.key, _Known(objects.place(chunk), 0))

    def write(self, chunks: Sequence[tuple[ChunkInfo, Buffers]], used_at: float) -> None:
        """Raises `TierFull` at the quota. Only `collect` makes room."""
        latest = {chunk.key: (chunk, buffers) for chunk, buffers in chunks}
        self._each(self._writers, lambda pair: self._write(*pair, used_at), list(latest.values()))
        self._publish_if_due()

    def _write(self, chunk: ChunkInfo, buffers: Buffers, used_at: float) -> None:
        coding, stored = self._codec.encode(chunk, buffers)
        place, size_bytes = objects.place(chunk), self.footprint(total_bytes(stored))
        with self._lock:
            old = self._known.get(chunk.key, _Known(place, 0))
            added_bytes = size_bytes - old.counted_bytes
            if self.used_bytes + added_bytes > self.capacity_bytes:
                if size_bytes <= self.capacity_bytes:
                    self._refused_bytes = max(self._refused_bytes, size_bytes)
                raise TierFull(f"{self.bucket.url} has reached its quota")
            self.used_bytes += added_bytes
            self._written_bytes += size_bytes
            self._undeleted.discard(chunk.key)
        try:
            header = memoryview(objects.header(chunk, coding, stored))
            with self._codec.writes.transfer(size_bytes):
                self.bucket.put(objects.name(place), [header, *stored])
        except BucketError:
            with self._lock:
                self.used_bytes = max(0, self.used_bytes - added_bytes)
            raise
        with self._lock:
            self._known[chunk.key] = _Known(place, size_bytes)
        self._uses.add([chunk.key], used_at)

    def start_reads(self, reads: Sequence[tuple[ChunkInfo, Buffers]]) -> StartedReads:
        return read_on(self._chunk_readers, self, reads)

    def read(self, chunk: ChunkInfo, into: Buffers) -> None:
        self.remember(chunk)
        name, header = objects.name(objects.place(chunk)), bytearray(objects.HEADER_BYTES)
        whole = [memoryview(header), *into]
        # Parts are asked for at once, as if the chunk were raw. Those past its end come back empty.
        count = max(1, round(chunk.size_bytes / self._part_bytes))
        part_bytes = -(-total_bytes(whole) // count)

        starts = range(0, total_bytes(whole), part_bytes)

        def get(start: int) -> Fetched:
            return self.bucket.get_into(name, window(whole, start, start + part_bytes), start)

        try:
            with self._codec.reads.transfer(chunk.size_bytes) as transfer:
                parts = self._each(self._part_readers, get, starts)
                transfer.size_bytes = sum(part.size_bytes for part in parts)
        except ObjectMissing:
            raise ChunkLost(f"chunk {chunk.key.hex()} is not in {self.bucket.url}") from None
        if len({part.etag for part in parts if part.size_bytes}) > 1:
            raise TierError(f"another daemon replaced chunk {chunk.key.hex()} while it was read")
        stored_bytes = transfer.size_bytes - objects.HEADER_BYTES
        decode(objects.check(chunk, bytes(header), into, stored_bytes), into, stored_bytes)

    def touch(self, keys: Sequence[bytes], used_at: float) -> None:
        self._uses.add(keys, used_at)
        self._publish_if_due()

    def _publish_if_due(self) -> None:
        if time.monotonic() - self._published_at >= _PUBLISH_SECONDS:
            self._published_at = time.monotonic()
            with suppress(BucketError):  # They stay pending.
                self._uses.publish(self.bucket)

    def delete(self, keys: Sequence[bytes]) -> None:
        """A chunk that this tier never wrote, found or read goes at its next collection."""
        with self._lock:
            known = {key: self._known[key] for key in keys if key in self._known}
            self._undeleted.update(islice(keys, _MAX_UNDELETED - len(self._undeleted)))
        self.bucket.delete([objects.name(entry.place) for entry in known.values()])
        with self._lock:
            self._undeleted.difference_update(known)
            for key in known:
                if entry := self._known.pop(key, None):
                    self.used_bytes = max(0, self.used_bytes - entry.counted_bytes)

    def collect(
        self,
        now: float,
        kv_ttl_seconds: float | None,
        retired_namespaces: Collection[bytes],
        quota_of: QuotaOf | None = None,
    ) -> Collected:
        """List the bucket, and remove what is retired, expired, or least recently used.

        A race with a write or a use, here or in another daemon, costs at most a miss.
        """
        with self._collecting:
            with self._lock:
                known, undeleted = dict(self._known), set(self._undeleted)
                written_bytes = self._written_bytes
                room_bytes = min(
                    int(self.capacity_bytes * _COLLECTED_SHARE),
                    self.capacity_bytes - self._refused_bytes,
                )
            self._uses.publish(self.bucket)
            # Notes come first, so that each chunk that they name is older than the listing.
            noted, notes = uses.read_notes(self.bucket)
            census = Census(self._while_open(self.bucket.list(objects.CHUNKS)), noted)
            expired_at = now - (kv_ttl_seconds or math.inf)
            with self._lock:
                undeleted &= self._undeleted
            leaving = census.leaving(
                room_bytes, expired_at, retired_namespaces, undeleted, quota_of
            )
            names = map(objects.name, self._while_open(census.places(leaving)))
            while batch := list(islice(names, 1000)):
                self.bucket.delete(batch)
            kept = census.uses(~leaving)
            if len(notes) > 1 or len(kept) < len(noted):
                uses.write_note(self.bucket, kept)
                self.bucket.delete(notes)

            held = census.holds(known, ~leaving)
            forgotten = []
            with self._lock:
                self.used_bytes = census.size_bytes(~leaving) + self._written_bytes - written_bytes
                self._refused_bytes = 0
                self._undeleted -= undeleted
                for (key, entry), is_held in zip(known.items(), held, strict=True):
                    if not is_held and self._known.get(key) is entry:
                        del self._known[key]
                        forgotten.append(key)
            return Collected(int(leaving.sum()), census.size_bytes(leaving), forgotten)

    def _while_open(self, items: Iterable[T]) -> Iterable[T]:
        for item in items:
            if self._closed:
                raise TierError("the S3 tier is closed")
            yield item

    def _each(
        self, pool: ThreadPoolExecutor, work: Callable[[T], R], items: Sequence[T]
    ) -> list[R]:
        """Even after a failure, no thread is still at work on the caller's buffers."""
        if len(items) == 1:
            return [work(items[0])]
        with self._lock:
            if self._closed:
                raise TierError("the S3 tier is closed")
            futures = [pool.submit(work, item) for item in items]
        wait(futures)
        return [future.result() for future in futures]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for pool in (self._chunk_readers, self._part_readers, self._finders, self._writers):
            pool.shutdown()
        with suppress(BucketError):
            self._uses.publish(self.bucket)
