"""The daemon's end of the filter sockets. wire/filter_socket.py describes what travels on them."""

import socket
from collections import Counter
from functools import partial

from kvtier.history import Namespaces
from kvtier.memory.key_filter import OwnedKeyFilter
from kvtier.server.auth.access import Access
from kvtier.wire.filter_socket import MAGIC, MISS, Spared
from kvtier.wire.sockets.aio import AsyncSocket


class FilterServer:
    def __init__(
        self,
        key_filter: OwnedKeyFilter | None,
        counters: Counter[str],
        namespaces: Namespaces,
        access: Access,
    ) -> None:
        """A daemon that finds KV or sessions elsewhere too has no filter."""
        self._filter = key_filter
        self._counters = counters
        self._peers: set[AsyncSocket] = set()
        namespaces.on_new_epoch.append(self._close_all)
        access.on_revoked.append(self._close_all)

    async def serve(self, peer: AsyncSocket) -> None:
        """For a trusted worker, since the filter shows every tenant's keys."""
        if self._filter is None:
            return
        socket.send_fds(peer.raw, [MAGIC], [self._filter.fd])
        self._peers.add(peer)
        try:
            await peer.receive_until_closed(partial(self._count, bytearray()))
        finally:
            self._peers.remove(peer)

    def _count(self, unread: bytearray, data: bytes) -> None:
        """As the calls would have. The policy learns nothing from a use of no chunk."""
        unread += data
        whole, counters = len(unread) - len(unread) % MISS.size, self._counters
        for spared, tokens in MISS.iter_unpack(unread[:whole]):
            counters["sure_misses"] += 1
            if spared == Spared.LOOKUP:
                counters["lookup_tokens.no_history"] += tokens
            elif spared == Spared.RESTORE:
                counters["restores"] += 1
                counters["requested_tokens"] += tokens
                counters["miss_tokens.no_history"] += tokens
        del unread[:whole]

    def _close_all(self) -> None:
        for peer in self._peers:
            peer.shut_down()
