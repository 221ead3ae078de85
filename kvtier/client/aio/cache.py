"""The cache for asyncio. Each call runs its blocking twin on a thread, so the loop stays free."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Unpack

from kvtier.client.admission.arguments import check_admit
from kvtier.client.admission.tickets import OnWait
from kvtier.client.aio.layers import AsyncLayerRestore, AsyncLayerSave
from kvtier.client.aio.threads import CallThreads, PrefillOnLoop, Result, SubmittedSave, to_the_end
from kvtier.client.aio.tickets import AdmitCoroutine, AsyncTicket
from kvtier.client.arguments import (
    Kv,
    MediaList,
    Prefills,
    SaveOptions,
    State,
    Tokens,
    check_restore,
    check_save,
)
from kvtier.client.cache import Cache
from kvtier.client.results import Restored, RestorePlan, Saved, SessionInfo
from kvtier.client.transfer.restore import Prefill
from kvtier.core.spec import ModelSpec
from kvtier.wire.deadline import Deadline


class AsyncCache:
    """`Cache`, with calls to await. Made by `AsyncClient.cache`."""

    def __init__(self, cache: Cache, threads: CallThreads) -> None:
        self._cache = cache
        self._threads = threads

    @property
    def spec(self) -> ModelSpec:
        return self._cache.spec

    async def save(
        self,
        session_id: str | None,
        tokens: Tokens,
        kv: Kv | None = None,
        **options: Unpack[SaveOptions],
    ) -> Saved:
        """If cancelled, it still ends only when `kv` may be overwritten."""
        save = check_save(self._cache._binding, session_id, tokens, kv, options)
        return await self._run(partial(self._cache._save, save), save.deadline)

    def submit_save(
        self,
        session_id: str | None,
        tokens: Tokens,
        kv: Kv | None = None,
        **options: Unpack[SaveOptions],
    ) -> asyncio.Future[Saved]:
        """Start a save, in order with the session's other calls. Raises `Overloaded` at once."""
        save = check_save(self._cache._binding, session_id, tokens, kv, options)
        return SubmittedSave(save.submit(0))

    async def restore(
        self,
        session_id: str | None,
        into: Kv | None,
        tokens: Tokens | None = None,
        prefill: Prefill | None = None,
        start: int = 0,
        limit: int | None = None,
        *,
        state: State | None = None,
        media: MediaList | None = None,
        timeout: float | None = None,
    ) -> Restored:
        """`prefill` runs on this loop, and may be a coroutine function."""
        restore = check_restore(
            self._cache._binding,
            session_id,
            into,
            state,
            tokens,
            media,
            prefill,
            start,
            limit,
            timeout,
        )
        restore.prefill = bridge = PrefillOnLoop(prefill, restore.view) if prefill else None
        # The bridge waits for the loop's stream. That of the restore's thread holds others' work.
        restore.view = replace(restore.view, libraries=set())

        def cancel() -> None:
            restore.is_cancelled = True
            if bridge:
                bridge.cancel()

        work = self._threads.start(partial(self._cache._restore, restore), restore.deadline)
        return await to_the_end(work, cancel)

    async def save_layers(
        self,
        session_id: str | None,
        tokens: Tokens,
        kv: Kv,
        **options: Unpack[SaveOptions],
    ) -> AsyncLayerSave:
        save = check_save(self._cache._binding, session_id, tokens, kv, options)
        make = partial(self._cache._save_layers, save)
        return await AsyncLayerSave._open(make, self._run, save.deadline)

    async def restore_layers(
        self,
        session_id: str | None,
        into: Kv | None,
        tokens: Tokens | None = None,
        *,
        start: int = 0,
        limit: int | None = None,
        state: State | None = None,
        media: MediaList | None = None,
        timeout: float | None = None,
    ) -> AsyncLayerRestore:
        restore = check_restore(
            self._cache._binding,
            session_id,
            into,
            state,
            tokens,
            media,
            None,
            start,
            limit,
            timeout,
        )
        make = partial(self._cache._restore_layers, restore)
        return await AsyncLayerRestore._open(make, self._run, restore.deadline)

    async def _run(self, call: Callable[[], Result], deadline: Deadline | None = None) -> Result:
        return await to_the_end(self._threads.start(call, deadline), lambda: None)

    async def _ask(self, call: Callable[..., Result], timeout: float | None) -> Result:
        """The wait for a thread counts against the time-out."""
        deadline = self._cache._link.deadline(timeout)
        return await self._threads.start(lambda: call(timeout=deadline.left_seconds), deadline)

    async def history(self, session_id: str, *, timeout: float | None = None) -> list[int]:
        return await self._ask(partial(self._cache.history, session_id), timeout)

    async def session(self, session_id: str, *, timeout: float | None = None) -> SessionInfo:
        return await self._ask(partial(self._cache.session, session_id), timeout)

    async def lookup(
        self,
        tokens: Tokens,
        *,
        session_id: str | None = None,
        media: MediaList | None = None,
        timeout: float | None = None,
    ) -> int:
        return await self._ask(
            partial(self._cache.lookup, tokens, session_id=session_id, media=media), timeout
        )

    async def prefetch(
        self,
        session_id: str | None,
        tokens: Tokens | None = None,
        *,
        media: MediaList | None = None,
        timeout: float | None = None,
    ) -> int:
        return await self._ask(
            partial(self._cache.prefetch, session_id, tokens, media=media), timeout
        )

    async def plan(
        self,
        session_id: str | None,
        tokens: Tokens | None = None,
        *,
        start: int = 0,
        media: MediaList | None = None,
        timeout: float | None = None,
    ) -> RestorePlan:
        return await self._ask(
            partial(self._cache.plan, session_id, tokens, start=start, media=media), timeout
        )

    async def report(
        self,
        *,
        slots: int | None = None,
        kv_bytes: int | None = None,
        prefills: Prefills = (),
        busy: float | None = None,
        timeout: float | None = None,
    ) -> None:
        report = partial(self._cache.report, slots=slots, kv_bytes=kv_bytes)
        await self._ask(partial(report, prefills=prefills, busy=busy), timeout)

    def admit(
        self,
        session_id: str,
        tokens: int,
        *,
        output_tokens: int = 0,
        priority_class: str | None = None,
        images: bool = False,
        tenant: str | None = None,
        returning: bool = False,
        on_wait: OnWait | None = None,
        timeout: float | None = None,
    ) -> AdmitCoroutine:
        """For `await` or `async with`. A waiter takes no thread, and `on_wait` may be async."""
        request = check_admit(
            self.spec, session_id, tokens, output_tokens, priority_class, images, tenant, returning
        )
        link, start = self._cache._link, self._threads.start
        return AdmitCoroutine(AsyncTicket._admit(link, start, request, on_wait, timeout))

    async def drop(self, session_id: str, *, timeout: float | None = None) -> bool:
        return await self._ask(partial(self._cache.drop, session_id), timeout)

    async def delete(self, session_id: str, *, timeout: float | None = None) -> bool:
        return await self._ask(partial(self._cache.delete, session_id), timeout)
