"""Which chunks a cold tier codes: those of lossy specs, and others where it is measured to pay."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvtier.core.chunks import ChunkInfo
from kvtier.core.spec import DTYPE_BYTES, ModelSpec
from kvtier.tiers import codec_blocks
from kvtier.tiers.base import Buffers, ChunkLost
from kvtier.tiers.buffers import gather, total_bytes, window

Compression = Literal["auto", "on", "off"]
Specs = Callable[[bytes], ModelSpec | None]
"""Gives the spec of a namespace's key, if it is known. Called from any thread."""

RAW, BLOCKS = 0, 1
"""The codings, as they are stored."""

MAX_CODED_BYTES = 96 * 2**20
"""A larger chunk stays raw, since its coded form would be held in anonymous memory."""
_SAMPLE_BYTES = 256 * 2**10
"""Also the least transfer whose time says more about bandwidth than about latency."""
_SAMPLE_EVERY_BYTES = 64 * 2**20
_MEMORY_BYTES = 2**30
_READS_OVER_WRITES = 4.0
"""Until a read is timed, reads are taken to be this much faster than writes."""
_MARGIN = 1.25


def no_specs(namespace: bytes) -> None:
    return None


def _main_dtype(spec: ModelSpec) -> str:
    """That of most of a chunk's bytes. A snapshot's is often wider than the model's own."""
    sizes = Counter[str]()
    for tensor in spec.state:
        sizes[tensor.dtype if tensor.dtype in DTYPE_BYTES else "float32"] += tensor.size_bytes
    return max(sizes, key=sizes.__getitem__, default=spec.dtype)


@dataclass
class Transfer:
    size_bytes: int
    """May be corrected before the transfer ends."""


class Meter:
    """A tier's bandwidth of late: bytes over the time when any transfer was running."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._running = 0
        self._since = self._seconds = self._bytes = 0.0

    @contextmanager
    def transfer(self, size_bytes: int) -> Iterator[Transfer]:
        transfer = Transfer(size_bytes)
        if size_bytes < _SAMPLE_BYTES:
            yield transfer
            return
        with self._lock:
            if not self._running:
                self._since = self._clock()
            self._running += 1
        done = False
        try:
            yield transfer
            done = True
        finally:
            with self._lock:
                self._running -= 1
                now = self._clock()
                if done:  # A time-out says nothing about bandwidth.
                    kept = 0.5 ** (transfer.size_bytes / _MEMORY_BYTES)
                    self._seconds = self._seconds * kept + now - self._since
                    self._bytes = self._bytes * kept + transfer.size_bytes
                self._since = now

    @property
    def seconds_per_byte(self) -> float | None:
        with self._lock:
            return self._seconds / self._bytes if self._bytes else None


class Sample(NamedTuple):
    """What the lossless codec did with some KV. Times are in seconds per raw byte."""

    saved_share: float
    encode_seconds: float
    decode_seconds: float

    def pays(self, write_seconds: float, read_seconds: float) -> bool:
        """A restore must get faster, and so must a write and a restore together."""
        return (
            self.decode_seconds * _MARGIN < self.saved_share * read_seconds
            and self.encode_seconds + self.decode_seconds
            < self.saved_share * (write_seconds + read_seconds)
        )


def take_sample(buffers: Buffers, width: int) -> Sample:
    start = (total_bytes(buffers) - _SAMPLE_BYTES) // 8 * 4
    raw = gather(
        window(buffers, start, start + _SAMPLE_BYTES), memoryview(bytearray(_SAMPLE_BYTES))
    )
    began = time.perf_counter()
    coded = codec_blocks.encode_planes([raw], width)
    encode_seconds = (time.perf_counter() - began) / _SAMPLE_BYTES
    if coded is None:
        return Sample(0.0, encode_seconds, 0.0)
    coded_bytes = len(gather(coded, raw))
    began = time.perf_counter()
    codec_blocks.decode([raw], coded_bytes)
    decode_seconds = (time.perf_counter() - began) / _SAMPLE_BYTES
    return Sample(1 - coded_bytes / _SAMPLE_BYTES, encode_seconds, decode_seconds)


class Codec:
    """One tier's choice of coding. The tier times its transfers with `writes` and `reads`."""

    def __init__(self, compression: Compression, specs: Specs) -> None:
        self.writes, self.reads = Meter(), Meter()
        self._compression, self._specs = compression, specs
        self._lock = threading.Lock()
        self._samples: dict[str, tuple[Sample, int]] = {}
        """By dtype, each with the bytes that may pass until the next."""

    def encode(self, chunk: ChunkInfo, buffers: Buffers) -> tuple[int, Buffers]:
        """The coding, and the bytes to store, which are never more than the chunk's."""
        coded = None
        if chunk.size_bytes <= MAX_CODED_BYTES:
            spec = self._specs(chunk.namespace)
            dtype = _main_dtype(spec) if spec else "bfloat16"
            if spec and spec.lossy:
                coded = codec_blocks.encode_int8(buffers, spec, chunk.tokens)
            elif self._compression == "on" or (
                self._compression == "auto"
                and chunk.size_bytes >= _SAMPLE_BYTES
                and self._pays(buffers, dtype)
            ):
                coded = codec_blocks.encode_planes(buffers, DTYPE_BYTES[dtype])
        return (BLOCKS, coded) if coded else (RAW, buffers)

    def _pays(self, buffers: Buffers, dtype: str) -> bool:
        size_bytes, write_seconds = total_bytes(buffers), self.writes.seconds_per_byte
        if write_seconds is None:
            return False
        with self._lock:
            sample, left_bytes = self._samples.get(dtype, (None, 0))
            if sample is None or left_bytes <= 0:
                sample, left_bytes = take_sample(buffers, DTYPE_BYTES[dtype]), _SAMPLE_EVERY_BYTES
            self._samples[dtype] = sample, left_bytes - size_bytes
        read_seconds = self.reads.seconds_per_byte or write_seconds / _READS_OVER_WRITES
        return sample.pays(write_seconds, read_seconds)


def decode(coding: int, buffers: Buffers, stored_bytes: int) -> None:
    """Turn the stored bytes at the start of `buffers` into the chunk, which fills them."""
    if coding == BLOCKS:
        codec_blocks.decode(buffers, stored_bytes)
    elif coding != RAW or stored_bytes != total_bytes(buffers):
        raise ChunkLost(f"a chunk of coding {coding} and {stored_bytes} bytes can't be decoded")
