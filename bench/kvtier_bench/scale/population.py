"""The sessions that fill a store. Each follows from its number, so any process can check any."""

import time
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvtier import Client, ModelSpec
from kvtier.core.chunks import ChunkInfo
from kvtier.core.namespace import DEFAULT_TENANT, Namespace
from kvtier.core.prompt import Prompt
from kvtier.core.spec import block_bytes
from kvtier.history import records
from kvtier.history.database import Change, Database
from kvtier.history.session import Chain, History, Session
from kvtier.server.config.settings import Settings
from kvtier.tiers.base import Buffers
from kvtier.tiers.disk import DiskTier
from kvtier_bench.report import Progress
from kvtier_bench.worker import Context, Worker

SPEC = ModelSpec("scale", layers=2, kv_heads=1, head_dim=8, dtype="float16", chunk_tokens=16)
SESSION_CHUNKS = 10
SESSION_TOKENS = SESSION_CHUNKS * SPEC.chunk_tokens
CHUNK_BYTES = SPEC.chunk_tokens * block_bytes(SPEC)

_NAMESPACE = Namespace(DEFAULT_TENANT, SPEC, epoch=0)
_BATCH_SESSIONS = 2000


def context(number: int) -> Context:
    """No two share a chunk. Ids are not in the order of their saves, as real ones are not."""
    rng = np.random.default_rng(number)
    return Context(rng.bytes(16).hex(), rng.integers(0, 2**17, SESSION_TOKENS).tolist())


def worker(client: Client) -> Worker:
    return Worker(client.cache(SPEC), SESSION_TOKENS, seed=0)


def fill(data_dir: Path, sessions: int, source: Worker, progress: Progress) -> None:
    """Write the first `sessions` sessions as a daemon would, in a fraction of the time.

    A daemon has saved one here, and has stopped. KV that an earlier attempt wrote is kept.
    """
    usual = Settings.model_construct()
    with (
        closing(Database(data_dir / "sessions", usual.history_size)) as database,
        closing(DiskTier([data_dir / "kv"], usual.disk_size)) as disk,
    ):
        written = {info.key for info, _ in disk.scan()}
        for first in range(0, sessions, _BATCH_SESSIONS):
            progress(f"{first:,} of {sessions:,} sessions")
            rows: list[Change] = []
            chunks: list[tuple[ChunkInfo, Buffers]] = []
            for one in map(context, range(first, min(first + _BATCH_SESSIONS, sessions))):
                prompt, keys = Prompt(np.array(one.tokens, "<u4").tobytes()), list[bytes]()
                prompt.extend_keys(keys, _NAMESPACE.key, SPEC.chunk_tokens, SESSION_TOKENS)
                rows += _rows(one.session_id, prompt, keys[-1])
                if not written.issuperset(keys):
                    chunks += _chunks(source, one, keys)
            database.apply(rows)
            disk.write(chunks, time.time())


def _rows(session_id: str, prompt: Prompt, tail: bytes) -> list[Change]:
    session = Session(DEFAULT_TENANT, session_id, created_at=time.time(), used_at=time.time())
    session.chains[_NAMESPACE.key] = Chain(SESSION_TOKENS, tail, tail, SPEC.chunk_tokens)
    return records.changes(session, History(1, _NAMESPACE.tokenizer, prompt), session.replica)


def _chunks(source: Worker, one: Context, keys: list[bytes]) -> list[tuple[ChunkInfo, Buffers]]:
    tensors: NDArray[np.generic] = np.array(source.kv(one))
    tokens = SPEC.chunk_tokens
    chunks: list[tuple[ChunkInfo, Buffers]] = []
    parent = _NAMESPACE.key
    for start, key in zip(range(0, SESSION_TOKENS, tokens), keys, strict=True):
        data = tensors[..., start : start + tokens, :].tobytes()
        info = ChunkInfo(key, parent, _NAMESPACE.key, start, tokens, len(data))
        chunks.append((info, [memoryview(data)]))
        parent = key
    return chunks
