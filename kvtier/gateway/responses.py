"""Stored responses, which the gateway keeps in kvtier and not in an engine.

vLLM's own store is one for all callers, and dies with its engine. Here a response is the metadata
of a session of its tenant, with all items of its conversation. So any gateway and any engine can
go on from it, and an admin can export and delete it. It names the session in which the engine has
saved the same conversation, so that both are deleted together.

For the other way round, a further session lists a conversation's responses, and the daemon deletes
all that are on it with the conversation. A response is listed as it is admitted, and always before
it is written. List and responses lie on one daemon, since daemons need not share a bucket.
"""

import asyncio
import contextlib
import functools
import hashlib
import json
import logging
import re
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar
from weakref import WeakValueDictionary

import kvtier
from kvtier.client.connectors.serving import delete_keeping_responses, is_in_fleet
from kvtier.client.connectors.tenants import for_tenant
from kvtier.core.salts import RESPONSES_PREFIX, response_list_id
from kvtier.gateway.apis.base import Json, encode
from kvtier.gateway.apis.openai import Response
from kvtier.gateway.backends import OWN_SPEC, Backends, Daemon
from kvtier.gateway.errors import Refusal, invalid
from kvtier.gateway.routing import in_order_for
from kvtier.gateway.sessions import Session

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_ID = re.compile(r"resp_[0-9a-f]{32}")
_UNDER_WAY = ("queued", "in_progress")
_DELETE_SECONDS = 30.0
_HOME_DIGITS = 4


def homed_id(request_id: str, session: Session) -> str:
    """The ids of a session's responses end alike, and their end chooses their daemon."""
    home = hashlib.sha256(ascii(session.id).encode()).hexdigest()[:_HOME_DIGITS]
    return request_id[:-_HOME_DIGITS] + home


class ResponseStore:
    def __init__(self, backends: Backends, weigh: Callable[[bytes], None]) -> None:
        """`weigh` raises for JSON that this process must not parse."""
        self._weigh = weigh
        self._backends = backends
        self._own_cache = functools.cache(lambda daemon: daemon.blocking.cache(OWN_SPEC))
        self._list_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def read(self, tenant: str | None, response_id: str) -> Json:
        """Another tenant's is not found, like one that never was."""
        name, failure = _name(response_id), None
        for daemon in self._daemons(response_id):
            try:
                found = await self._call(daemon, tenant, name, kvtier.Cache.session)
            except kvtier.SessionNotFound:
                continue
            except kvtier.Error as error:
                failure = error
            else:
                self._weigh(found.metadata)
                record: Json = json.loads(found.metadata)
                return record
        raise failure or self._missing(response_id)

    async def enlist(
        self, tenant: str | None, record: Json, began_at: float, *, is_first: bool
    ) -> None:
        """From now on, a delete of its session keeps it from being written. Never fails."""
        add = functools.partial(_enlist, record=record, began_at=began_at, is_first=is_first)
        with contextlib.suppress(kvtier.Error):
            await self._change_list(self._daemons(record["response"]["id"])[0], tenant, record, add)

    async def write(self, tenant: str | None, record: Json, began_at: float) -> None:
        """Returns once it is durable. A delete since `began_at` outlasts it."""
        response_id, metadata = record["response"]["id"], encode(record)
        add = functools.partial(_enlist, record=record, began_at=began_at)

        def save(cache: kvtier.Cache, name: str) -> None:
            cache.save(name, [], metadata=metadata, replace=True, began_at=began_at)

        async def write_to(daemon: Daemon) -> None:
            await self._change_list(daemon, tenant, record, add)
            await self._call(daemon, tenant, _name(response_id), save)

        *daemons, last = self._daemons(response_id)
        for daemon in daemons:
            with contextlib.suppress(kvtier.Unavailable):
                return await write_to(daemon)
        return await write_to(last)

    async def delete(self, tenant: str | None, response_id: str) -> None:
        """The record goes last, so that a delete that fails can be repeated."""
        record = await self.read(tenant, response_id)
        await self.delete_session(tenant, record["session_id"])
        await self.delete_session(tenant, _name(response_id))
        # A list that still names it does no harm.
        with contextlib.suppress(kvtier.Error):
            remove = functools.partial(_unlist, response_id=response_id)
            await self._change_list(self._daemons(response_id)[0], tenant, record, remove)

    async def delete_session(self, tenant: str | None, name: str) -> None:
        """On each daemon, since they need not be a fleet. The session's responses stay."""
        daemons = self._daemons(name)
        is_any_down = len(daemons) < len(self._backends.daemons)
        if is_any_down and not await asyncio.to_thread(is_in_fleet, daemons[0].blocking):
            raise kvtier.Unavailable("a daemon that may have the session is down")
        delete = functools.partial(delete_keeping_responses, timeout_seconds=_DELETE_SECONDS)
        for daemon in daemons:
            await self._call(daemon, tenant, name, delete)

    async def _change_list(
        self,
        daemon: Daemon,
        tenant: str | None,
        record: Json,
        change: Callable[[kvtier.Cache, str], None],
    ) -> None:
        """In turn within this process. A conflict says that another's change has got through."""
        name = response_list_id(record["session_id"])
        async with self._list_locks.setdefault((tenant, name), asyncio.Lock()):
            while True:
                with contextlib.suppress(kvtier.Conflict):
                    return await self._call(daemon, tenant, name, change)

    def _missing(self, response_id: str) -> Exception:
        """A caller who is told that it is gone would not ask again, nor delete it again."""
        if all(daemon.is_up for daemon in self._backends.daemons.values()):
            return _not_found(response_id)
        return kvtier.Unavailable("a daemon that may have the response is down")

    def _daemons(self, response_id: str) -> list[Daemon]:
        if not (live := [one for one in self._backends.daemons.values() if one.is_up]):
            raise kvtier.Unavailable("no daemon is up")
        return in_order_for(response_id[-_HOME_DIGITS:], live, lambda daemon: daemon.name)

    async def _call(
        self, daemon: Daemon, tenant: str | None, name: str, call: Callable[[kvtier.Cache, str], _T]
    ) -> _T:
        return await asyncio.to_thread(
            lambda: call(for_tenant(self._own_cache(daemon), tenant or ""), name)
        )


def _read_list(cache: kvtier.Cache, name: str) -> tuple[int, Json]:
    """Its version, and an object with the key `user` and then one for each response."""
    try:
        found = cache.session(name)
    except kvtier.SessionNotFound:
        return 0, {"user": ""}
    return found.version, json.loads(found.metadata)


def _enlist(
    cache: kvtier.Cache, name: str, record: Json, began_at: float, is_first: bool = False
) -> None:
    """The first of a new conversation asks no bucket, so that it works while that fails."""
    version, listed = (None, {"user": ""}) if is_first else _read_list(cache, name)
    if (response_id := record["response"]["id"]) not in listed:
        listed |= {"user": record["user"] or listed["user"], response_id: 1}
        cache.save(name, [], metadata=encode(listed), if_version=version, began_at=began_at)


def _unlist(cache: kvtier.Cache, name: str, response_id: str) -> None:
    version, listed = _read_list(cache, name)
    if not listed.pop(response_id, None):
        return
    if len(listed) > 1:
        cache.save(name, [], metadata=encode(listed), if_version=version)
    else:
        cache.delete(name)


def _name(response_id: str) -> str:
    if not _ID.fullmatch(response_id):
        raise _not_found(response_id)
    return RESPONSES_PREFIX + response_id


def _not_found(response_id: str) -> Refusal:
    return Refusal(404, "response_not_found", f"no response {response_id!r:.80} is stored")


class Responses:
    def __init__(self, store: ResponseStore) -> None:
        self.store = store
        self._background: dict[str, asyncio.Task[None]] = {}
        self._enlisting: set[asyncio.Task[None]] = set()

    async def expand(self, request: Response, tenant: str | None) -> Json | None:
        """Puts the conversation of the previous response before the input, and gives its record."""
        if request.options.background and (not request.is_stored or request.fields.stream):
            raise invalid("a response in the background must be stored, and is not streamed")
        if (previous_id := request.options.previous_response_id) is None:
            return None
        previous = await self.store.read(tenant, previous_id)
        if previous["response"]["status"] in _UNDER_WAY:
            raise invalid(f"the response {previous_id} is not finished")
        request.messages[:0] = [*previous["input"], *previous["response"]["output"]]
        return previous

    def prepare(self, request: Response, session: Session, request_id: str) -> Json:
        """Has the response stored as it ends. Gives its state until the engine has answered."""
        options, response_id, began_at = request.options, f"resp_{request_id}", time.time()
        # The first key is the one by which an admin finds a user's sessions.
        record: Json = {"user": session.user, "session": session.name, "is_named": session.is_named}
        record |= {"session_id": session.id, "input": json.loads(encode(request.messages))}
        own: Json = {"id": response_id, "previous_response_id": options.previous_response_id}
        own |= {"store": request.is_stored, "background": bool(options.background)}
        request.body.pop("previous_response_id", None)
        request.body |= {"request_id": response_id, "store": False, "background": False}

        async def on_response(response: Json) -> None:
            response |= own
            is_under_way = response.get("status") in _UNDER_WAY
            if not response["store"] or (is_under_way and not options.background):
                return
            try:
                if options.background and not is_under_way:
                    await self._check_wanted(session, response_id)
                await self.store.write(session.tenant, record | {"response": response}, began_at)
            except kvtier.Error as error:
                if options.background:
                    raise
                log.warning("the response %s is not stored: %s", response_id, error)
                response["store"] = False

        def on_admitted() -> None:
            """Beside the turn, whose first token need not wait for it."""
            if request.is_stored and not options.background:
                is_first = not (session.is_named or session.is_returning)
                enlisting = self.store.enlist(
                    session.tenant, record | {"response": own}, began_at, is_first=is_first
                )
                self._enlisting.add(task := asyncio.create_task(enlisting))
                task.add_done_callback(self._enlisting.discard)

        request.on_response, request.on_admitted = on_response, on_admitted
        return {
            "object": "response",
            "created_at": int(began_at),
            "model": request.fields.model,
            "status": "queued",
            "output": [],
        }

    async def start(
        self, request: Response, queued: Json, run: Callable[[], Awaitable[Json | None]]
    ) -> None:
        """`run` makes the response, and gives the error if it fails."""

        async def in_background() -> None:
            failure: Json | None = {"code": "server_error", "message": "the gateway has stopped"}
            try:
                failure = await run()
            finally:
                del self._background[queued["id"]]
                if failure is not None:
                    with contextlib.suppress(kvtier.Error, Refusal):
                        await request.on_response(queued | {"status": "failed", "error": failure})

        await request.on_response(queued)
        self._background[queued["id"]] = asyncio.create_task(in_background())

    async def cancel(self, tenant: str | None, response_id: str) -> Json:
        """Another gateway that runs it finds it cancelled at its end."""
        began_at, record = time.time(), await self.store.read(tenant, response_id)
        response: Json = record["response"]
        if response["status"] in _UNDER_WAY:
            response["status"] = "cancelled"
            await self.store.write(tenant, record, began_at)
            if task := self._background.get(response_id):
                task.cancel()
        elif response["status"] != "cancelled":
            raise invalid(f"the response is {response['status']}, so it can't be cancelled")
        return response

    async def delete(self, tenant: str | None, response_id: str) -> None:
        await self.store.delete(tenant, response_id)
        if task := self._background.get(response_id):
            task.cancel()

    async def close(self) -> None:
        for task in (tasks := list(self._background.values())):
            task.cancel()
        await asyncio.gather(*tasks, *self._enlisting, return_exceptions=True)

    async def _check_wanted(self, session: Session, response_id: str) -> None:
        try:
            record = await self.store.read(session.tenant, response_id)
        except Refusal:
            # It may have reached its engine only after its delete.
            await self.store.delete_session(session.tenant, session.id)
            raise
        if record["response"]["status"] not in _UNDER_WAY:
            raise Refusal(499, "cancelled", "the response was cancelled")
