"""The S3 tier: one object for each chunk, in a bucket that several daemons may share."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import compress, islice
from typing import NamedTuple, TypeVar

from kvtier.core.chunks import ChunkInfo
from kvtier.tiers.base import Buffers, ChunkLost, StartedReads, TierError, read_on
from kvtier.tiers.bucket import Bucket, Fetched, ObjectMissing
from kvtier.tiers.buffers import total_bytes, window
from kvtier.tiers.codec import Codec, Compression, Specs, decode, no_specs
from kvtier.tiers.s3 import objects, uses
from kvtier.tiers.s3.collector import RANGE_CHUNKS, Collector
from kvtier.tiers.s3.eviction import QuotaOf, Rules
from kvtier.tiers.s3.ledger import Claim, Ledger
from kvtier.tiers.s3.ranges import LOWEST
from kvtier.wire.deadline import Deadline

PART_BYTES = 32 * 2**20
"""A larger chunk is read in ranges of about this size. Some stores read the whole object for
each range, so smaller parts pay only where one stream is slow, as on AWS."""
_READ_THREADS, _FIND_THREADS, _WRITE_THREADS = 24, 16, 8
# However many ranges there are, a daemon writes about a note a second, and no more at once.
_MAX_NOTES = 64
_AWAIT_SECONDS, _POLL_SECONDS = 2.0, 0.1
_MAX_KNOWN = 2**18
_MAX_UNDELETED = 2**18

T = TypeVar("T")
R = TypeVar("R")


class Collected(NamedTuple):
    chunks: int
    size_bytes: int
    forgotten: list[bytes]
    """Keys that this tier wrote or found, and that the bucket no longer holds."""
    ranges: int = 0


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
        range_chunks: int = RANGE_CHUNKS,
    ) -> None:
        self.bucket = bucket
        self.capacity_bytes = size_bytes
        self._part_bytes = part_bytes
        self._codec = Codec(compression, specs)
        self._lock = threading.Lock()
        self._known: OrderedDict[bytes, bytes] = OrderedDict()
        """Places by key. A delete or a use gives only keys, and an object's name takes more."""
        self._undeleted: set[bytes] = set()
        """Deleted keys whose names are not known, or whose delete failed. Left to `collect`."""
        self._ledger = Ledger(bucket, size_bytes)
        self._collector = Collector(bucket, self._ledger, range_chunks)
        self._uses = uses.PendingUses()
        self._published_at = time.monotonic()
        self._collecting = threading.Lock()
        # Apart, so that a restore never queues behind uploads, nor a lookup behind either.
        self._chunk_readers = ThreadPoolExecutor(_READ_THREADS, "kvtier-s3-read")
        self._part_readers = ThreadPoolExecutor(_READ_THREADS, "kvtier-s3-part")
        self._finders = ThreadPoolExecutor(_FIND_THREADS, "kvtier-s3-find")
        self._writers = ThreadPoolExecutor(_WRITE_THREADS, "kvtier-s3-write")

    @property
    def used_bytes(self) -> int:
        """What the ledger last said, with this daemon's own writes and deletes since."""
        return self._ledger.used_bytes

    @property
    def wants_collection(self) -> bool:
        """Whether writes are being refused, or soon will be. Does not block."""
        return self._ledger.wants_collection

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
                self._known[chunk.key] = objects.place(chunk)
                self._known.move_to_end(chunk.key)
            while len(self._known) > _MAX_KNOWN:
                self._known.popitem(last=False)

    def write(self, chunks: Sequence[tuple[ChunkInfo, Buffers]], used_at: float) -> None:
        """Raises `TierFull` at the quota. Only `collect` makes room."""
        latest = {chunk.key: (chunk, buffers) for chunk, buffers in chunks}
        self._each(self._writers, lambda pair: self._write(*pair, used_at), list(latest.values()))

    def _write(self, chunk: ChunkInfo, buffers: Buffers, used_at: float) -> None:
        coding, stored = self._codec.encode(chunk, buffers)
        place, size_bytes = objects.place(chunk), self.footprint(total_bytes(stored))
        with self._ledger.writing(place, size_bytes):
            with self._lock:
                self._undeleted.discard(chunk.key)
            header = memoryview(objects.header(chunk, coding, stored))
            with self._codec.writes.transfer(size_bytes):
                self.bucket.put(objects.name(place), [header, *stored])
        self.remember(chunk)
        self._uses.add([place], used_at + self.bucket.clock.ahead_seconds())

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
        """The next `collect` publishes it. A chunk that this tier never met is passed over."""
        places = filter(None, map(self._known.get, keys))
        self._uses.add(places, used_at + self.bucket.clock.ahead_seconds())

    def _publish_uses(self, most: int) -> None:
        if self._uses:
            self._ledger.refresh()
            self._published_at = time.monotonic()
            self._uses.publish(self.bucket, self._ledger.range_of, min(most, _MAX_NOTES))

    def delete(self, keys: Sequence[bytes]) -> None:
        """A chunk that this tier never met goes when this tier next collects its range."""
        with self._lock:
            known = {key: self._known[key] for key in keys if key in self._known}
            self._undeleted.update(islice(keys, _MAX_UNDELETED - len(self._undeleted)))
        self.bucket.delete(list(map(objects.name, known.values())))
        self._ledger.deleted(known.values())
        with self._lock:
            self._undeleted.difference_update(known)
            for key in known:
                self._known.pop(key, None)

    def purge(self, namespaces: Iterable[bytes]) -> None:
        """Remove all chunks of these namespaces now."""
        for namespace in namespaces:
            self._collector.purge(namespace)

    def collect(
        self,
        now: float,
        kv_ttl_seconds: float | None,
        retired_namespaces: Collection[bytes],
        quota_of: QuotaOf | None = None,
        *,
        period_seconds: float = 0.0,
        most_ranges: float = math.inf,
    ) -> Collected:
        """Remove what is retired, expired, or least recently used, from the ranges that are due.

        A range is due if it has some of that, or if no daemon has listed it for `period_seconds`.
        """
        expired_at = now + self.bucket.clock.ahead_seconds() - (kv_ttl_seconds or math.inf)
        rules = Rules(0, expired_at, retired_namespaces, quota_of, period_seconds)
        done: list[Collected] = []
        with self._collecting:
            self._publish_uses(1 + int(time.monotonic() - self._published_at))
            began_at, patience = math.inf, Deadline.after(_AWAIT_SECONDS)
            while len(done) < most_ranges:
                if claim := self._ledger.claim(rules, self._collector.range_chunks // 4, began_at):
                    began_at = min(began_at, claim.range.claimed_at)
                    done.append(self._collect(claim))
                elif self._ledger.is_awaiting_others and patience.left_seconds:
                    time.sleep(_POLL_SECONDS)
                else:
                    break
        chunks, size_bytes = sum(one.chunks for one in done), sum(one.size_bytes for one in done)
        forgotten = [key for one in done for key in one.forgotten]
        return Collected(chunks, size_bytes, forgotten, len(done))

    def _collect(self, claim: Claim) -> Collected:
        with self._lock:
            known, undeleted = dict(self._known), set(self._undeleted)

        def still_undeleted() -> set[bytes]:
            with self._lock:
                undeleted.intersection_update(self._undeleted)
            return undeleted

        census, leaving = self._collector.collect(claim, still_undeleted)
        first, end = claim.range.first, census.rest or claim.end
        here = [key for key, at in known.items() if first <= at and (end is None or at < end)]
        gone = list(compress(here, ~census.holds(here, ~leaving)))
        if first != LOWEST or end is not None:
            undeleted = {*gone, *compress(undeleted, census.holds(undeleted, leaving))} & undeleted
        with self._lock:
            self._undeleted -= undeleted
            forgotten = [key for key in gone if self._known.get(key) is known[key]]
            for key in forgotten:
                del self._known[key]
        return Collected(int(leaving.sum()), census.size_bytes(leaving), forgotten, 1)

    def _each(
        self, pool: ThreadPoolExecutor, work: Callable[[T], R], items: Sequence[T]
    ) -> list[R]:
        """Even after a failure, no thread is still at work on the caller's buffers."""
        if len(items) == 1:
            return [work(items[0])]
        with self._lock:
            if self._collector.is_closed:
                raise TierError("the S3 tier is closed")
            futures = [pool.submit(work, item) for item in items]
        wait(futures)
        return [future.result() for future in futures]

    def close(self) -> None:
        with self._lock:
            self._collector.is_closed = True
        for pool in (self._chunk_readers, self._part_readers, self._finders, self._writers):
            pool.shutdown()
        with self._collecting, suppress(TierError):
            self._ledger.close()
            self._publish_uses(_MAX_NOTES)
