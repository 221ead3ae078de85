"""Notes reads and saves in the log as they happen. It hashes no chunk, and copies no prompt."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import partial

from kvtier.cache.losses import Losses
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import Prompt
from kvtier.core.snapshots import weights_of
from kvtier.history import Namespaces, Session
from kvtier.server.requests.entries import Drop, Past, Read, Save
from kvtier.server.requests.recent import RecentLog
from kvtier.transfer.base import Piece, Target
from kvtier.transfer.matching import leading

# An older one might leave the log before the outcome comes that needs it.
_REUSE_SECONDS = 5.0


@dataclasses.dataclass(slots=True)
class _Reading:
    session: str | None
    read: Read | None = None


_reading: ContextVar[_Reading] = ContextVar("reading")


def read_name(namespace: Namespace, session: str | None, tokens: int, mark: int) -> Hashable:
    """The same for all of a model's ranks and parts."""
    spec = namespace.spec
    return weights_of(spec), spec.dtype, spec.ranks, tokens, mark if session is None else session


@dataclasses.dataclass
class LogWriter:
    """A `TransferObserver`."""

    log: RecentLog
    namespaces: Namespaces
    losses: Losses

    def reading(self, session_id: str | None) -> None:
        _reading.set(_Reading(session_id))

    def matched(self, target: Target, pieces: Sequence[Piece], start: int, end: int) -> None:
        if not self.log.capacity_bytes:
            return
        reading, namespace, now = _reading.get(), target.namespace, time.time()
        key, session, prompt = namespace.key, reading.session, target.prompt
        head = pieces if namespace.is_state else leading(list(pieces), start)
        reach = head[-1].end if head else start
        name = read_name(namespace, session, len(prompt), prompt.mark() if session is None else 0)
        reads = self.log.reads(namespace.tenant, name)
        read = reads[-1] if reads and self._is_current(reads[-1], target, now) else None
        known = read.ends.get(key) if read else None
        if known is not None and reach >= end:  # It was only the call that stopped there.
            reach = max(reach, known)
        if read is None or (known is not None and known != reach):
            earlier, read = read, self._add_read(target, session, name, now)
            if earlier is not None:
                read.ends |= earlier.ends
                read.anchors |= earlier.anchors
                read.state_key = earlier.state_key
        if known is None or reach < end:
            read.is_cut = reach >= end
        reading.read, read.last_at, read.ends[key] = read, now, reach
        if reach < end and read.past and (chain := read.past.chains.get(key)):
            is_lost = reach < chain.tokens and chain.tail and read.tail_loss is None
            read.tail_loss = self.losses.find(chain.tail) if is_lost else read.tail_loss
        if namespace.is_state:
            read.state_key = key
        elif anchor := _last_whole_chunk(head, namespace.spec.chunk_tokens):
            read.anchors[key] = anchor

    def restoring(self, missed: Counter[str]) -> None:
        if (read := _reading.get().read) is not None:
            read.missed = missed

    def declined(self, load_seconds: float, recompute_seconds: float) -> None:
        if (read := _reading.get().read) is not None:
            read.declined = load_seconds, recompute_seconds

    def saving(self, target: Target, kv_tokens: int) -> Callable[[bytes, int], None]:
        namespace, prompt, session = target
        name = session.id if session else None
        save = Save(time.time(), namespace, name, None, len(prompt), kv_tokens=kv_tokens)
        # One that has lost a race with its session's delete has no history.
        if self.log.capacity_bytes and (session is None or session.history.version):
            save.text = self.log.text(namespace.tenant, name, prompt)
            self.log.add(save)
        return partial(_stored, save)

    def dropped(self, session: Session) -> None:
        for namespace in filter(None, map(self.namespaces.get, session.chains)):
            self.log.add(Drop(time.time(), namespace, session.id, None, 0))

    def _is_current(self, read: Read, target: Target, now: float) -> bool:
        namespace, prompt, session = target
        if now - read.at > _REUSE_SECONDS or read.namespace.epoch != namespace.epoch:
            return False
        if read.is_live != self.namespaces.is_live(namespace):
            return False
        if session is None or read.past is None:
            is_same_past = session is None and read.past is None
        else:
            is_same_past = (read.past.version, read.past.chains) == (
                _version(session),
                session.chains,
            )
        return is_same_past and read.text is not None and self._holds(read.text.prompt, prompt)

    def _holds(self, text: Prompt, prompt: Prompt) -> bool:
        return text is prompt or text.common(prompt) >= len(self.log.clipped(prompt))

    def _add_read(self, target: Target, name_sent: str | None, name: Hashable, now: float) -> Read:
        (namespace, prompt, session), log, past = target, self.log, None
        text = log.text(namespace.tenant, name_sent, prompt)
        if session is not None:
            history = session.history.prompt
            common = prompt.common(history)
            own = text if common == len(history) else log.text(session.tenant, session.id, history)
            chains = dict(session.chains)
            past = Past(own, len(history), common, chains, session.used_at, _version(session))
        is_live, tokens = self.namespaces.is_live(namespace), len(prompt)
        read = Read(
            now, namespace, name_sent, text, tokens, past, name=name, is_live=is_live, last_at=now
        )
        log.add(read)
        return read


def _version(session: Session) -> tuple[int, int]:
    return session.lineage, session.history.version


def _last_whole_chunk(pieces: Sequence[Piece], chunk_tokens: int) -> tuple[int, bytes] | None:
    """A session's own chunk may hold other tokens past the piece's end, and is not that."""
    for piece in reversed(pieces):
        for chunk in reversed(piece.chunks):
            info = chunk.info
            if info.tokens == chunk_tokens and info.start + chunk_tokens <= piece.end:
                return info.start + chunk_tokens, info.key
    return None


def _stored(save: Save, tail: bytes, tokens: int) -> None:
    save.tail, save.stored_tokens, save.stored_at = tail, tokens, time.time()
