"""The Pages service: KV that an engine names by hashes of its own."""

import asyncio
from dataclasses import dataclass, field

from kvtier.core.errors import InvalidArgument, PermissionDenied
from kvtier.core.limits import MAX_CHUNKS, check_count
from kvtier.core.page_keys import MAX_PAGE_KEY_BYTES, page_key
from kvtier.history import Namespaces
from kvtier.server.auth.tokens import Role
from kvtier.server.rpc.guard import Call
from kvtier.server.rpc.messages import decode_lease, decode_namespace, decode_nodes, encode_window
from kvtier.transfer import ChunkLocator, SessionLifecycle
from kvtier.transfer.leases import Lessee
from kvtier.transfer.pages import PageLease, PageRun, PageTransfers
from kvtier.wire.v1 import pages_pb2 as pb


def _pages(namespaces: Namespaces, message: pb.PageKeys, call: Call) -> PageRun:
    namespace = namespaces.bound(decode_namespace(message.binding, call))
    if not namespace.is_state and namespace.spec.block_tokens != namespace.spec.chunk_tokens:
        raise InvalidArgument("a page is one chunk, so block_tokens must equal chunk_tokens")
    check_count("the number of keys", len(message.keys), 1, MAX_CHUNKS)
    check_count("the length of after", len(message.after), 0, MAX_PAGE_KEY_BYTES)
    if not all(0 < len(key) <= MAX_PAGE_KEY_BYTES for key in message.keys):
        raise InvalidArgument(f"each key must have 1 to {MAX_PAGE_KEY_BYTES} bytes")
    keys = [page_key(namespace.key, key) for key in message.keys]
    return PageRun(namespace, keys, page_key(namespace.key, message.after), message.pages_before)


def _worker(request: pb.SavePagesRequest | pb.RestorePagesRequest) -> Lessee:
    return Lessee(decode_lease(request.lease), nodes=decode_nodes(request.numa_nodes))


@dataclass
class PagesService:
    namespaces: Namespaces
    locator: ChunkLocator
    lifecycle: SessionLifecycle
    transfers: PageTransfers
    _retiring: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def find(self, request: pb.FindPagesRequest, call: Call) -> pb.FindPagesResponse:
        pages = _pages(self.namespaces, request.pages, call)
        stored = await self.transfers.find(pages, request.search_from, call.deadline)
        return pb.FindPagesResponse(stored=stored, epoch_retired=self._is_retired(pages))

    async def save(self, request: pb.SavePagesRequest, call: Call) -> pb.PageLease:
        pages, worker = _pages(self.namespaces, request.pages, call), _worker(request)
        return self._reply(pages, await self.transfers.save(pages, worker, call.deadline))

    async def restore(self, request: pb.RestorePagesRequest, call: Call) -> pb.PageLease:
        pages, worker = _pages(self.namespaces, request.pages, call), _worker(request)
        return self._reply(pages, await self.transfers.restore(pages, worker, call.deadline))

    async def retire(self, request: pb.RetirePagesRequest, call: Call) -> pb.RetirePagesResponse:
        """All ranks of an engine ask, and must end up in the same epoch."""
        sent = decode_namespace(request.binding, call)
        model = sent.spec.name
        await self.locator.sync_epochs(call.deadline)
        async with self._retiring:
            if self.namespaces.is_live(self.namespaces.bound(sent)):
                # An epoch spans all tenants.
                if call.caller.role < Role.ADMIN:
                    raise PermissionDenied(
                        f"only an admin's token can clear stored KV; run "
                        f"`kvtier-admin invalidate {model}`"
                    )
                await self.lifecycle.invalidate(model, call.deadline)
        return pb.RetirePagesResponse(epoch=self.namespaces.epoch(model))

    def _reply(self, pages: PageRun, opened: PageLease) -> pb.PageLease:
        reply = pb.PageLease(
            pages=opened.pages, start=opened.start, epoch_retired=self._is_retired(pages)
        )
        encode_window(opened.window, reply.window)
        return reply

    def _is_retired(self, pages: PageRun) -> bool:
        return not self.namespaces.is_live(pages.namespace)
