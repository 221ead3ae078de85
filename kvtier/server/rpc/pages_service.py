"""The Pages service: KV that an engine names by hashes of its own."""

import asyncio

from kvtier.core.errors import InvalidArgument, PermissionDenied
from kvtier.core.limits import check_count
from kvtier.core.page_keys import MAX_PAGE_KEY_BYTES, page_key
from kvtier.server.auth.tokens import Role
from kvtier.server.parts import Parts
from kvtier.server.rpc.cache_service import _lease, _namespace, _window
from kvtier.server.rpc.guard import Call
from kvtier.transfer.lifecycle import Store
from kvtier.transfer.matching import MAX_CHUNKS
from kvtier.transfer.pages import Opened, Pages, PageTransfers
from kvtier.wire.v1 import pages_pb2 as pb


def _pages(store: Store, message: pb.PageKeys, call: Call) -> Pages:
    namespace = store.namespaces.bound(_namespace(message.binding, call))
    if namespace.spec.block_tokens != namespace.spec.chunk_tokens:
        raise InvalidArgument("a page is one chunk, so block_tokens must equal chunk_tokens")
    check_count("the number of keys", len(message.keys), 1, MAX_CHUNKS)
    check_count("the length of after", len(message.after), 0, MAX_PAGE_KEY_BYTES)
    if not all(0 < len(key) <= MAX_PAGE_KEY_BYTES for key in message.keys):
        raise InvalidArgument(f"each key must have 1 to {MAX_PAGE_KEY_BYTES} bytes")
    keys = [page_key(namespace.key, key) for key in message.keys]
    return Pages(namespace, keys, page_key(namespace.key, message.after))


class PagesService:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._transfers = PageTransfers(store)
        self._retiring = asyncio.Lock()

    async def find(self, request: pb.FindPagesRequest, call: Call) -> pb.FindPagesResponse:
        pages = _pages(self._store, request.pages, call)
        stored = await self._transfers.find_pages(pages, request.search_from, call.deadline)
        return pb.FindPagesResponse(stored=stored, epoch_retired=self._is_retired(pages))

    async def save(self, request: pb.SavePagesRequest, call: Call) -> pb.PageLease:
        pages, lease = _pages(self._store, request.pages, call), _lease(request.lease)
        return self._reply(pages, await self._transfers.save_pages(pages, lease, call.deadline))

    async def restore(self, request: pb.RestorePagesRequest, call: Call) -> pb.PageLease:
        pages, lease = _pages(self._store, request.pages, call), _lease(request.lease)
        return self._reply(pages, await self._transfers.restore_pages(pages, lease, call.deadline))

    async def retire(self, request: pb.RetirePagesRequest, call: Call) -> pb.RetirePagesResponse:
        """All ranks of an engine ask, and must end up in the same epoch."""
        store, sent = self._store, _namespace(request.binding, call)
        model = sent.spec.name
        await store.elsewhere.sync_epochs(call.deadline)
        async with self._retiring:
            if store.namespaces.is_live(store.namespaces.bound(sent)):
                # An epoch spans all tenants.
                if call.caller.role < Role.ADMIN:
                    raise PermissionDenied(
                        f"only an admin's token can clear stored KV; run "
                        f"`kvtier-admin invalidate {model}`"
                    )
                await store.invalidate(model)
                await store.elsewhere.sync_epochs(call.deadline)
        return pb.RetirePagesResponse(epoch=store.namespaces.epoch(model))

    def _reply(self, pages: Pages, opened: Opened) -> pb.PageLease:
        return pb.PageLease(
            pages=opened.pages,
            start=opened.start,
            window=_window(opened.window),
            epoch_retired=self._is_retired(pages),
        )

    def _is_retired(self, pages: Pages) -> bool:
        return not self._store.namespaces.is_live(pages.namespace)


async def attach(parts: Parts) -> None:
    parts.services["Pages"] = PagesService(parts.store)
