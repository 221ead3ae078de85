"""The disk tier: chunks in one LMDB file that stays within a quota."""

import errno
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import lmdb

from kvtier._btree import Damaged
from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import StartupError
from kvtier.core.units import format_size
from kvtier.tiers.base import Buffers, ChunkLost, StartedReads, TierError, TierFull, read_on
from kvtier.tiers.buffers import checksum, total_bytes, window
from kvtier.tiers.codec import Codec, Compression, Specs, decode, no_specs
from kvtier.tiers.disk import shrink, slices
from kvtier.tiers.disk.environment import Entry, Environment
from kvtier.tiers.disk.file import FULL_ERRNOS, LmdbFile, capacity_bytes
from kvtier.tiers.disk.folder import OVERHEAD_BYTES, Folder
from kvtier.tiers.disk.listing import Listing
from kvtier.tiers.disk.record import ENTRY_BYTES, Record, unpack

MIN_SIZE_BYTES = 512 * slices.PAGE_BYTES
_HANDOFF_BYTES = 2**20
"""From this size, a chunk is hashed on another thread while LMDB copies it."""

log = logging.getLogger(__name__)


class DiskTier:
    name = "disk"

    def __init__(
        self,
        path: Path,
        size_bytes: int,
        *,
        compression: Compression = "auto",
        specs: Specs = no_specs,
    ) -> None:
        if size_bytes < MIN_SIZE_BYTES:
            raise StartupError(
                f"disk_size is {format_size(size_bytes)}; make it at least "
                f"{format_size(MIN_SIZE_BYTES)}, or 0 to turn the disk tier off"
            )
        self._quota_bytes = size_bytes - OVERHEAD_BYTES
        self.capacity_bytes = capacity_bytes(self._quota_bytes)
        self._codec = Codec(compression, specs)
        self._writer = threading.Lock()
        self._hasher = ThreadPoolExecutor(1, "kvtier-disk")
        self._read_threads = ThreadPoolExecutor(4, "kvtier-disk-read")
        self._readers = 0
        self._readers_changed = threading.Condition()
        self._closed = False
        self._env: Environment | None = None
        try:
            with ExitStack() as stack:
                self._folder = stack.enter_context(closing(Folder(path)))
                self._folder.prepare()
                self._env = self._recover()
                stack.pop_all()
        except (OSError, lmdb.Error) as error:
            raise StartupError(
                f"the disk tier can't open {path}: {error}; "
                "mend that, choose another data_dir, or set disk_size to 0"
            ) from error

    def _recover(self) -> Environment:
        if self._folder.data.exists():
            try:
                with ExitStack() as stack:
                    env = Environment(self._folder.data, self._quota_bytes)
                    stack.callback(env.close)
                    if not env.file.over_quota:
                        env.remove_orphans()
                        stack.pop_all()
                        return env
                    self._shrink(env)
                self._folder.adopt_draft()
                return self._recover()
            except (Damaged, lmdb.Error, OSError) as error:
                if isinstance(error, OSError) and error.errno not in (errno.EIO, *FULL_ERRNOS):
                    raise
                self._folder.set_aside(str(error))
        return self._create()

    def _create(self) -> Environment:
        self._folder.draft.unlink(missing_ok=True)
        LmdbFile.create(self._folder.draft)
        self._folder.adopt_draft()
        return Environment(self._folder.data, self._quota_bytes)

    def _shrink(self, old: Environment) -> None:
        log.info("disk_size has shrunk; keeping the most recently used KV that fits")
        LmdbFile.create(self._folder.draft)
        with closing(Environment(self._folder.draft, self._quota_bytes)) as new:
            records = filter(None, _records(old))
            shrink.copy_best(records, old, new, self.capacity_bytes)

    def footprint(self, size_bytes: int) -> int:
        return slices.footprint(size_bytes)

    def scan(self) -> Iterable[tuple[ChunkInfo, float]]:
        found = Listing()

        def scan(env: Environment) -> None:
            nonlocal found
            found = Listing(_entries(env))
            env.remove(found.damaged)

        self._change(scan)
        return found

    def write(self, chunks: Sequence[tuple[ChunkInfo, Buffers]], used_at: float) -> None:
        entries = {chunk.key: self._entry(chunk, buffers, used_at) for chunk, buffers in chunks}

        def write(env: Environment) -> None:
            env.remove(list(entries))
            env.put(list(entries.values()))
            env.file.sync()

        try:
            with self._codec.writes.transfer(sum(total_bytes(e.stored) for e in entries.values())):
                self._change(write)
        finally:
            for entry in entries.values():
                entry.record()  # No thread may still be reading the caller's buffers.

    def _entry(self, chunk: ChunkInfo, buffers: Buffers, used_at: float) -> Entry:
        coding, stored = self._codec.encode(chunk, buffers)

        def pack() -> bytes:
            return Record(
                chunk, used_at, coding, total_bytes(stored), checksum(chunk.key, stored)
            ).pack()

        if chunk.size_bytes < _HANDOFF_BYTES or self._closed:
            return Entry(chunk.key, stored, cache(pack))
        return Entry(chunk.key, stored, self._hasher.submit(pack).result)

    def start_reads(self, reads: Sequence[tuple[ChunkInfo, Buffers]]) -> StartedReads:
        return read_on(self._read_threads, self, reads)

    def read(self, chunk: ChunkInfo, into: Buffers) -> None:
        with self._readers_changed:
            env = self._env
            if env is None:
                kind = TierError if self._closed else ChunkLost
                raise kind("the disk tier has no open file")
            self._readers += 1
        try:
            record = unpack(env.entries(chunk.key))
            if not record or record.chunk.size_bytes != chunk.size_bytes:
                raise Damaged("it has no sound record")
            stored = window(into, 0, record.stored_bytes)
            with self._codec.reads.transfer(record.stored_bytes):
                env.reader.read(env.slices(chunk.key), stored)
            if checksum(chunk.key, stored) != record.checksum:
                raise Damaged("its checksum is wrong")
        except (Damaged, OSError) as error:
            raise ChunkLost(f"chunk {chunk.key.hex()} can't be read from disk: {error}") from error
        finally:
            with self._readers_changed:
                self._readers -= 1
                self._readers_changed.notify_all()
        decode(record.coding, into, record.stored_bytes)

    def touch(self, keys: Sequence[bytes], used_at: float) -> None:
        def touch(env: Environment) -> None:
            records = (unpack(env.entries(key)) for key in sorted(set(keys)))
            stale = [record for record in records if record and record.used_at < used_at]
            env.rewrite([(old.chunk.key, old._replace(used_at=used_at).pack()) for old in stale])

        self._change(touch)

    def delete(self, keys: Sequence[bytes]) -> None:
        def delete(env: Environment) -> None:
            if env.remove(sorted(set(keys))):
                env.file.sync()

        self._change(delete)

    def _change(self, change: Callable[[Environment], None]) -> None:
        """If the file turns out to be damaged, the change is made to an empty one."""
        with self._writer:
            if self._closed:
                raise TierError("the disk tier is closed")
            try:
                if self._env:
                    try:
                        return change(self._env)
                    except (Damaged, lmdb.Error) as error:
                        # Errors of the operating system have positive codes, and may pass.
                        if getattr(error, "code", 0) > 0:
                            raise
                        self._close_environment()
                        self._folder.set_aside(str(error))
                self._env = self._create()
                return change(self._env)
            except (Damaged, lmdb.Error, OSError) as error:
                code = error.errno if isinstance(error, OSError) else getattr(error, "code", 0)
                kind = TierFull if code in FULL_ERRNOS else TierError
                raise kind(f"the disk tier in {self._folder.path} failed: {error}") from error

    def _close_environment(self) -> None:
        with self._readers_changed:
            env, self._env = self._env, None
            self._readers_changed.wait_for(lambda: not self._readers)
        if env:
            env.close()

    def close(self) -> None:
        self._read_threads.shutdown()
        with self._writer:
            if not self._closed:
                self._closed = True
                self._close_environment()
                self._hasher.shutdown()
                self._folder.close()


def _entries(env: Environment) -> Iterator[bytes]:
    return (env.entries(bytes([first])) for first in range(256))


def _records(env: Environment) -> Iterator[Record | None]:
    for entries in _entries(env):
        for at in range(0, len(entries), ENTRY_BYTES):
            yield unpack(entries[at : at + ENTRY_BYTES])
