"""The namespaces that hold KV, and the current epochs. Both are durable.

Each model has an epoch, and so has each tenant. A namespace's is the XOR of the two, and each is 0
until it is first retired. Workers know only the model's, so they go on when a tenant's changes.
"""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Literal

from kvtier.core.errors import Damaged, InvalidArgument
from kvtier.core.namespace import Namespace
from kvtier.core.spec import ModelSpec
from kvtier.eventloop.tasks import shielded
from kvtier.history.database import Delete, Put
from kvtier.history.database.journal import Journal
from kvtier.wire.messages import decode_spec, encode_spec
from kvtier.wire.v1.records_pb2 import EpochRecord, NamespaceRecord


def new_epoch() -> int:
    return secrets.randbits(63) + 1


@lru_cache(maxsize=4096)
def _epoch_name(tenant: str) -> str:
    """A tenant's epoch is stored and shared as a model's is. It outlives the tenant's name."""
    return f"\0tenant {hashlib.sha256(tenant.encode()).hexdigest()[:32]}"


@lru_cache(maxsize=256)
def _shifted(namespace: Namespace, tenant_epoch: int) -> Namespace:
    return Namespace(namespace.tenant, namespace.spec, namespace.epoch ^ tenant_epoch)


def _record(namespace: Namespace) -> NamespaceRecord:
    spec = encode_spec(namespace.spec)
    return NamespaceRecord(tenant=namespace.tenant, spec=spec, epoch=namespace.epoch)


def decode_namespaces(records: Iterable[NamespaceRecord]) -> Iterator[Namespace]:
    """Without those of a spec that only a later release knows: here, their KV is a miss."""
    for record in records:
        with contextlib.suppress(InvalidArgument):
            yield Namespace(record.tenant, decode_spec(record.spec), record.epoch)


class Namespaces:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._epochs = {
            record.model: record for record in map(EpochRecord.FromString, self._rows("epochs"))
        }
        self._epochs_turn = asyncio.Lock()
        stored = decode_namespaces(map(NamespaceRecord.FromString, self._rows("namespaces")))
        self._known = {namespace.key: namespace for namespace in stored}
        self.get = self._known.get
        self.on_new_epoch: list[Callable[[], None]] = []

    def _rows(self, table: Literal["epochs", "namespaces"]) -> Iterator[bytes]:
        for _, row in self._journal.database.scan(table):
            # Passing over a damaged epoch would bring invalidated KV back.
            if row is None:
                raise Damaged(f"a value in {table} fails its checksum")
            yield row

    def epoch(self, model: str) -> int:
        return record.epoch if (record := self._epochs.get(model)) else 0

    def tenant_epoch(self, tenant: str) -> int:
        return self.epoch(_epoch_name(tenant))

    def is_live(self, namespace: Namespace) -> bool:
        tenant_epoch = self.tenant_epoch(namespace.tenant)
        return namespace.epoch == self.epoch(namespace.spec.name) ^ tenant_epoch

    def bound(self, sent: Namespace) -> Namespace:
        """The namespace that a worker means, whose binding has the model's epoch alone."""
        tenant_epoch = self.tenant_epoch(sent.tenant)
        return _shifted(sent, tenant_epoch) if tenant_epoch else sent

    def holds_live_kv(self, key: bytes) -> bool:
        namespace = self.get(key)
        return namespace is not None and self.is_live(namespace)

    def spec(self, key: bytes) -> ModelSpec | None:
        """Safe on any thread."""
        namespace = self.get(key)
        return namespace.spec if namespace else None

    def tenant(self, key: bytes) -> str:
        namespace = self.get(key)
        return namespace.tenant if namespace else ""

    def of_model(self, model: str) -> set[bytes]:
        return {key for key, namespace in self._known.items() if namespace.spec.name == model}

    def of_tenant(self, tenant: str) -> list[Namespace]:
        return [namespace for namespace in self._known.values() if namespace.tenant == tenant]

    def retired(self) -> set[bytes]:
        return {key for key, namespace in self._known.items() if not self.is_live(namespace)}

    def records(self, keys: Iterable[bytes]) -> list[NamespaceRecord]:
        return [_record(namespace) for key in keys if (namespace := self.get(key))]

    async def register(self, namespace: Namespace) -> None:
        if namespace.key not in self._known:
            row = _record(namespace).SerializeToString()
            await self._journal.commit([Put("namespaces", namespace.key, row)])
            self._known[namespace.key] = namespace

    async def adopt(
        self, tenant: str, records: Iterable[NamespaceRecord]
    ) -> dict[bytes, Namespace]:
        """Register the live ones among another daemon's namespaces, and give them by key."""
        found = (one for one in decode_namespaces(records) if one.tenant == tenant)
        live = {namespace.key: namespace for namespace in found if self.is_live(namespace)}
        for namespace in live.values():
            await self.register(namespace)
        return live

    def retire(self, model: str) -> Awaitable[None]:
        """Start a new epoch. It is random, so that no two daemons can arrive at an old one."""
        return shielded(self._retire(model))

    def retire_tenant(self, tenant: str) -> Awaitable[None]:
        """The same for all models, and one tenant."""
        return self.retire(_epoch_name(tenant))

    async def _retire(self, model: str) -> None:
        async with self._epochs_turn:
            old = self._epochs.get(model, EpochRecord())
            replaces = old.epoch if old.is_shared else old.replaces
            await self._set(EpochRecord(model=model, epoch=new_epoch(), replaces=replaces))

    def epoch_records(self) -> list[EpochRecord]:
        return list(self._epochs.values())

    async def agree(self, offered: Iterable[EpochRecord], agreed: Mapping[str, int]) -> list[str]:
        """Take the bucket's epochs, unless retired here since. Gives the models that changed."""
        before = {record.model: record for record in offered}
        changed = []
        async with self._epochs_turn:
            for model, epoch in agreed.items():
                record = EpochRecord(model=model, epoch=epoch, is_shared=True)
                if (ours := self._epochs.get(model)) is before.get(model) and ours != record:
                    changed += [model] if epoch != self.epoch(model) else []
                    await self._set(record)
        return changed

    async def _set(self, record: EpochRecord) -> None:
        key = hashlib.sha256(record.model.encode()).digest()
        await self._journal.commit([Put("epochs", key, record.SerializeToString())])
        self._epochs[record.model] = record
        for listener in self.on_new_epoch:
            listener()

    async def keep_only(self, used: Container[bytes]) -> None:
        """Forget the other namespaces. Only while no save is under way."""
        if unused := [key for key in self._known if key not in used]:
            await self._journal.commit([Delete("namespaces", key, key) for key in unused])
            for key in unused:
                del self._known[key]
