"""The log of recent reads, saves and requests, within a size and an age."""

import time
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator

from kvtier.core.limits import MAX_REMEMBERED_TOKENS
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import Prompt
from kvtier.eventloop.slices import in_slices
from kvtier.history import Namespaces, Session
from kvtier.server.requests.entries import Entry, Read, Request, Text

KEPT_SECONDS = 3600.0
_ENTRY_BYTES = 1280
_MAX_MEDIA = 1024
_LATEST_REQUESTS = 10
_READS_OF_A_PROMPT = 8
_REMEMBERED_DELETES = 4096
# A text without a session is found by the tokens before its last multiple of the stride.
_ANCHOR_STRIDE, _ANCHOR_TOKENS, _ANCHOR_PROBES = 256, 16, 16


def _anchors(prompt: Prompt) -> Iterator[bytes]:
    """Its own first, and then those of earlier turns that it may extend."""
    last = len(prompt) - len(prompt) % _ANCHOR_STRIDE
    for end in range(last, max(last - _ANCHOR_PROBES * _ANCHOR_STRIDE, -1), -_ANCHOR_STRIDE):
        yield prompt.cut(end - _ANCHOR_TOKENS, end) if end else prompt.cut(0, _ANCHOR_TOKENS)


def _entry_bytes(entry: Entry) -> int:
    """Without what entries share."""
    size_bytes = _ENTRY_BYTES + 4 * len(entry.session or "")
    if isinstance(entry, Request):
        size_bytes += sum(len(part.name) + len(part.value) for part in entry.key_parts)
    return size_bytes + (128 * len(entry.past.chains) if entry.past else 0)


def _namespace_bytes(namespace: Namespace) -> int:
    return 8192 + 256 * (len(namespace.spec.groups) + len(namespace.spec.state))


class TenantLog:
    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.size_bytes = 0
        self.entries: OrderedDict[Entry, None] = OrderedDict()
        """In the order in which they were added. A request is added a little after its time."""
        self.of_session: dict[str, set[Entry]] = {}
        self.reads: dict[Hashable, list[Read]] = {}
        self.texts: dict[Hashable, Text] = {}
        self.namespaces: Counter[bytes] = Counter()


class RecentLog:
    def __init__(self, capacity_bytes: int, namespaces: Namespaces) -> None:
        self.capacity_bytes = capacity_bytes
        self.size_bytes = 0
        self.started_at = time.time()
        self.latest: deque[Request] = deque(maxlen=_LATEST_REQUESTS)
        """Of all tenants, the newest first."""
        self._namespaces = namespaces
        self._tenants: dict[str, TenantLog] = {}
        self._fullest = ""
        self._deleted_at: OrderedDict[int, float] = OrderedDict()
        """By a hash of the name. An outcome may arrive after its session's delete."""
        self._deletes_known_from = 0.0
        self._dropped_at: dict[int, float] = {}
        self._most_tokens = min(MAX_REMEMBERED_TOKENS, capacity_bytes // 64)
        namespaces.on_new_epoch.append(self._forget_dropped_tenants)

    def entries(self, tenant: str) -> list[Entry]:
        return list(log.entries) if (log := self._tenants.get(tenant)) else []

    def reads(self, tenant: str, name: Hashable) -> list[Read]:
        """The oldest first."""
        return log.reads.get(name, []) if (log := self._tenants.get(tenant)) else []

    def clipped(self, prompt: Prompt) -> Prompt:
        return prompt.head(self._most_tokens, _MAX_MEDIA)

    def text(self, tenant: str, session: str | None, prompt: Prompt) -> Text:
        """An earlier turn's, if the prompt extends that. Add an entry with it before any wait."""
        prompt, log = self.clipped(prompt), self._tenants.get(tenant)
        own = next(_anchors(prompt)) if session is None else session
        for anchor in (_anchors(prompt) if session is None else [session]) if log else ():
            assert log is not None
            if (text := log.texts.get(anchor)) is None:
                continue
            if text.prompt.common(prompt) < min(len(text.prompt), len(prompt)):
                break
            if len(prompt) > len(text.prompt):
                self._leave(log, text)
                text.prompt, text.anchor = prompt, own
                self._enter(log, text)
            return text
        return Text(prompt, own)

    def add(self, entry: Entry) -> None:
        tenant = entry.namespace.tenant
        if (log := self._tenants.get(tenant)) is None:
            log = self._tenants[tenant] = TenantLog(self._namespaces.tenant_epoch(tenant))
        log.entries[entry] = None
        self._charge(log, _entry_bytes(entry))
        if not log.namespaces[key := entry.namespace.key]:
            self._charge(log, _namespace_bytes(entry.namespace))
        log.namespaces[key] += 1
        # The entry's own comes last, since that is the one that the next turn extends.
        for text in reversed(list(entry.texts)):
            if not text.users:
                self._enter(log, text)
            text.users += 1
        if entry.session is not None:
            log.of_session.setdefault(entry.session, set()).add(entry)
        if isinstance(entry, Request):
            self.latest.appendleft(entry)
        elif isinstance(entry, Read):
            (reads := log.reads.setdefault(entry.name, [])).append(entry)
            if len(reads) > _READS_OF_A_PROMPT:
                self._remove(reads[0])
        self._make_room(tenant)

    def is_deleted_since(self, tenant: str, session_id: str | None, at: float) -> bool:
        if at <= self._dropped_at.get(hash(tenant), 0.0):
            return True
        deleted_at = self._deleted_at.get(hash((tenant, session_id)), self._deletes_known_from)
        return session_id is not None and at <= deleted_at

    def forget_session(self, session: Session) -> None:
        name = hash((session.tenant, session.id))
        self._deleted_at[name] = time.time()
        self._deleted_at.move_to_end(name)
        if len(self._deleted_at) > _REMEMBERED_DELETES:
            self._deletes_known_from = self._deleted_at.popitem(last=False)[1]
        if log := self._tenants.get(session.tenant):
            for entry in list(log.of_session.get(session.id, ())):
                self._remove(entry)

    async def expire(self) -> None:
        before = time.time() - KEPT_SECONDS
        self._dropped_at = {name: at for name, at in self._dropped_at.items() if at > before}

        def due() -> Iterator[Entry]:
            for log in list(self._tenants.values()):
                while log.entries and (oldest := next(iter(log.entries))).at < before:
                    yield oldest

        async for entry in in_slices(due()):
            self._remove(entry)

    def _forget_dropped_tenants(self) -> None:
        """The delete of a tenant, on this daemon or another, gives it a new epoch."""
        for tenant, log in list(self._tenants.items()):
            if log.epoch != self._namespaces.tenant_epoch(tenant):
                self._dropped_at[hash(tenant)] = time.time()
                self.size_bytes -= self._tenants.pop(tenant).size_bytes
                for entry in log.entries:
                    entry.text = entry.past = None
                log.entries.clear()
                for entry in [one for one in self.latest if one.namespace.tenant == tenant]:
                    self.latest.remove(entry)

    def _make_room(self, tenant: str) -> None:
        """A tenant within its even share loses nothing to the others."""
        while self.size_bytes > self.capacity_bytes:
            share_bytes = self.capacity_bytes / len(self._tenants)
            for name in (tenant, self._fullest):
                if (log := self._tenants.get(name)) and log.size_bytes > share_bytes:
                    break
            else:
                self._fullest = max(self._tenants, key=lambda one: self._tenants[one].size_bytes)
                log = self._tenants[self._fullest]
            self._remove(next(iter(log.entries)))

    def _remove(self, entry: Entry) -> None:
        log = self._tenants[tenant := entry.namespace.tenant]
        del log.entries[entry]
        self._charge(log, -_entry_bytes(entry))
        log.namespaces[key := entry.namespace.key] -= 1
        if not log.namespaces[key]:
            del log.namespaces[key]
            self._charge(log, -_namespace_bytes(entry.namespace))
        for text in entry.texts:
            text.users -= 1
            if not text.users:
                self._leave(log, text)
        # A lease or a task may still hold the entry.
        entry.text = entry.past = None
        if entry.session is not None:
            log.of_session[entry.session].remove(entry)
            if not log.of_session[entry.session]:
                del log.of_session[entry.session]
        if isinstance(entry, Request) and entry in self.latest:
            self.latest.remove(entry)
        elif isinstance(entry, Read):
            log.reads[entry.name].remove(entry)
            if not log.reads[entry.name]:
                del log.reads[entry.name]
        if not log.entries:
            del self._tenants[tenant]

    def _enter(self, log: TenantLog, text: Text) -> None:
        log.texts[text.anchor] = text
        self._charge(log, text.size_bytes)

    def _leave(self, log: TenantLog, text: Text) -> None:
        if log.texts.get(text.anchor) is text:
            del log.texts[text.anchor]
        self._charge(log, -text.size_bytes)

    def _charge(self, log: TenantLog, size_bytes: int) -> None:
        log.size_bytes += size_bytes
        self.size_bytes += size_bytes
