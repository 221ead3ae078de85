"""Tells the policy, the other nodes and the trace of each use of a chain."""

import time
from dataclasses import dataclass

from kvtier.cache import CacheManager
from kvtier.history.session import Hints
from kvtier.policy.eviction.base import Use
from kvtier.policy.index import Chunk, without_inner_blocks
from kvtier.transfer.base import ChunkLocator, Target
from kvtier.transfer.trace import Trace

_NO_HINTS = Hints()


@dataclass
class UseRecorder:
    cache: CacheManager
    locator: ChunkLocator
    trace: Trace | None

    def loaded(self, target: Target, chain: list[Chunk]) -> None:
        self._record(target, chain, _NO_HINTS, is_save=False, is_interim=False)

    def saved(
        self, target: Target, chain: list[Chunk], hints: Hints, *, is_interim: bool, is_traced: bool
    ) -> None:
        use = self._record(target, chain, hints, is_save=True, is_interim=is_interim)
        if self.trace is not None and is_traced:
            self.trace.record(without_inner_blocks(chain, use.chunk_tokens), use)

    def _record(
        self, target: Target, chain: list[Chunk], hints: Hints, *, is_save: bool, is_interim: bool
    ) -> Use:
        namespace, prompt, session = target
        use = Use(
            now=time.time(),
            is_save=is_save,
            tokens=len(prompt),
            session=session.key if session else None,
            chunk_tokens=namespace.spec.chunk_tokens,
            output_tokens=hints.output_tokens,
            stop=hints.stop,
            expected_return_seconds=hints.expected_return_seconds,
            priority=hints.priority or (session.priority if session else 0.0) or 1.0,
            is_interim=is_interim,
            has_reply=True,
        )
        self.cache.bind(namespace)
        self.cache.use(chain, use)
        self.locator.used(target, chain, is_save=is_save)
        return use
