"""The client for asyncio."""

import asyncio
import contextlib
from typing import Self

from kvtier.client.aio.cache import AsyncCache
from kvtier.client.aio.threads import CallThreads
from kvtier.client.client import DEFAULT_TIMEOUT_SECONDS, Client
from kvtier.client.location import Location
from kvtier.core.spec import ModelSpec
from kvtier.wire.deadline import Deadline
from kvtier.wire.security.credentials import File
from kvtier.wire.transports.connector import Choice


class AsyncClient:
    """`Client` for asyncio.

    A save or restore that has begun holds a cancellation back until it has let go of the tensors.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        token: str | None = None,
        tls_ca: File | None = None,
        tls_client_cert: File | None = None,
        tls_client_key: File | None = None,
        transport: Choice | None = None,
    ) -> None:
        self._client = Client(
            address,
            timeout=timeout,
            token=token,
            tls_ca=tls_ca,
            tls_client_cert=tls_client_cert,
            tls_client_key=tls_client_key,
            transport=transport,
        )
        self._threads = CallThreads()

    def cache(self, spec: ModelSpec, *, timeout: float | None = None) -> AsyncCache:
        """Not awaited: the first contact is made in the background."""
        cache = self._client._unbound_cache(spec)
        self._client._link.deadline(timeout)
        with contextlib.suppress(RuntimeError):  # Closed, as the cache's calls will say.
            self._threads.executor.submit(self._client._bind_early, cache, timeout)
        return AsyncCache(cache, self._threads)

    async def locate(
        self, session_id: str, *, tenant: str | None = None, timeout: float | None = None
    ) -> list[Location]:
        deadline = self._client._link.deadline(timeout)
        return await self._threads.start(
            lambda: self._client.locate(session_id, tenant=tenant, timeout=deadline.left_seconds),
            deadline,
        )

    async def close(self, *, timeout: float | None = None) -> None:
        """Calls that are under way finish first, within `timeout`. If cancelled, it goes on."""
        await asyncio.shield(self._close(None if timeout is None else Deadline.after(timeout)))

    async def _close(self, deadline: Deadline | None) -> None:
        calls = asyncio.get_running_loop().run_in_executor(None, self._threads.close)
        await asyncio.wait([calls], timeout=deadline.left_seconds if deadline else None)
        await asyncio.to_thread(self._client._link.close, deadline)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
