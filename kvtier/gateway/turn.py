"""One request, from its count to its last token, through as many engines as that takes."""

import asyncio
import contextlib
import json
import logging
import time
from dataclasses import dataclass

import aiohttp
from aiohttp import web

import kvtier
from kvtier.gateway.apis.base import ApiRequest, content_of, encode
from kvtier.gateway.backends import Engine
from kvtier.gateway.errors import EngineLost, Refusal
from kvtier.gateway.monitoring import Record
from kvtier.gateway.reply import Reply
from kvtier.gateway.routing import Router, Wish, no_engine
from kvtier.gateway.sessions import Session, Sessions
from kvtier.gateway.sizes import PromptCounter, ReplyLengths
from kvtier.gateway.stream import Stream

log = logging.getLogger(__name__)

# A request that kills its engine must not go on to kill all.
_MOST_FAILOVERS = 2
_MOST_MESSAGE_CHARACTERS = 2000


@dataclass
class Services:
    """What all turns share."""

    sessions: Sessions
    counter: PromptCounter
    lengths: ReplyLengths
    router: Router


class Turn:
    def __init__(
        self,
        services: Services,
        request: ApiRequest,
        session: Session,
        reply: Reply,
        record: Record,
    ) -> None:
        self._services = services
        self._request = request
        self._session = session
        self._reply = reply
        self._record = record
        self._stream = Stream(request, reply, record) if request.fields.stream else None
        self._tokens = 0
        self._is_as_counted = True
        """Whether the engine's count is that of the prompt that the caller sent."""

    async def run(self) -> web.StreamResponse:
        """Raises `Refusal`, `CallerLeft` or `kvtier.Error`."""
        services, request, record = self._services, self._request, self._record
        model, tenant = record.model, self._session.tenant
        (self._tokens, key), locations = await asyncio.gather(
            services.counter.count(request, model, tenant),
            services.router.locate(model, self._session),
        )
        # No request takes more than its model's context. The engine refuses one that would.
        most = services.counter.most_tokens(request, model)
        tokens = min(self._tokens, most)
        output_tokens = min(services.lengths.expected(request, model, tenant), most - tokens)
        has_media = bool(content_of(request.prompt).media)
        wish = Wish(model, self._session, tokens, output_tokens, has_media, locations)
        try:
            return await self._serve(wish)
        finally:
            # Also after a hang-up, which OpenAI's client makes as soon as it has the last event.
            if record.usage is not None and not record.failovers:
                services.lengths.learn(request, record.model, tenant, record.usage)
                if self._is_as_counted and request.messages:
                    services.counter.learn(key, record.usage.prompt_tokens)

    async def _serve(self, wish: Wish) -> web.StreamResponse:
        while True:
            try:
                return await self._attempt(wish)
            except EngineLost as error:
                log.warning("request %s has lost its engine: %s", self._record.request_id, error)
                if self._stream and self._stream.has_ended:
                    return await self._reply.send(
                        b"data: [DONE]\n\n" * self._request.asks_for_usage
                    )
                await self._ready_for_another()
                wish = wish._replace(model=self._record.model)

    async def _attempt(self, wish: Wish) -> web.StreamResponse:
        services, record, began_at = self._services, self._record, time.monotonic()
        try:
            place = await services.router.admit(
                wish, self._notice, was_admitted=bool(record.failovers)
            )
        finally:
            record.queue_seconds += time.monotonic() - began_at
        async with place.ticket or place.permit or contextlib.nullcontext():
            if not record.failovers:
                services.sessions.admitted(self._request, self._session)
                self._request.admitted()
            if place.ticket is not None:
                record.model, record.reserved_tokens = place.ticket.model, place.ticket.tokens
                self._is_as_counted &= record.model == wish.model
                if not record.failovers:
                    await self._follow(place.ticket, wish)
            if (engine := services.router.engine(place, record.model, self._session)) is None:
                raise no_engine(record.model)
            record.engine = engine.url
            try:
                with engine.counted():
                    return await self._forward(engine)
            except EngineLost:
                if engine.is_up:
                    await engine.probe()
                raise

    async def _notice(self, place: int, seconds: float) -> None:
        if self._stream is not None:
            await self._reply.notice(place, seconds)

    async def _follow(self, ticket: kvtier.AsyncTicket, wish: Wish) -> None:
        """Changes the request as the ticket advises."""
        request, counter, tokens = self._request, self._services.counter, self._tokens
        self._record.step, tenant, fields = ticket.step, wish.session.tenant, len(request.body)
        for feature in ticket.features_off:
            request.turn_off(feature)
        if len(request.body) < fields:
            self._is_as_counted = False
        if ticket.max_output_tokens:
            request.cap_replies(max(1, ticket.max_output_tokens // request.replies))
        if (most := ticket.max_context_tokens) and tokens > most:
            if not self._is_as_counted:
                tokens, _ = await counter.count(request, wish.model, tenant)
            if await counter.shorten(request, wish.model, tenant, tokens, most):
                self._session, self._is_as_counted = self._session.shortened(), False

    async def _forward(self, engine: Engine) -> web.StreamResponse:
        request, record = self._request, self._record
        own_fields = self._services.sessions.engine_fields(request, self._session)
        body = request.body | own_fields | {"model": engine.model}
        async with engine.open(request.path, body, record.request_id) as answer:
            if self._stream and answer.ok and answer.content_type == "text/event-stream":
                await self._stream.relay(engine, answer)
                return await self._reply.send(b"")
            data = await answer.read()
        if not answer.ok:
            return await self._pass_failure(engine, answer, data)
        if b'"finish_reason":"abort"' in data and not await engine.probe():
            raise EngineLost(f"{engine.url} has shut down")
        try:
            found = json.loads(data)
        except ValueError:
            raise Refusal(502, "engine_error", "the engine's answer is not JSON") from None
        record.usage = request.usage_in(found)
        return self._reply.whole(encode(found) if await request.edit(found) else data)

    async def _pass_failure(
        self, engine: Engine, answer: aiohttp.ClientResponse, data: bytes
    ) -> web.Response:
        if answer.status >= 500 and not await engine.probe():
            raise EngineLost(f"{engine.url} gives {answer.status}")
        if answer.status == 401:
            log.error("the engine at %s refuses the backend's api_key", engine.url)
            raise Refusal(502, "engine_error", "the engine does not let the gateway in")
        if self._reply.stream is not None:
            message = data.decode(errors="replace")[:_MOST_MESSAGE_CHARACTERS]
            raise Refusal(answer.status, "engine_error", message)
        self._record.error = "engine_error"
        return self._reply.whole(data, answer.status, answer.content_type)

    async def _ready_for_another(self) -> None:
        record, request, stream = self._record, self._request, self._stream
        text = stream.resume() if stream else ""
        if text is None or record.failovers == _MOST_FAILOVERS:
            message = "the engine failed during this reply; send the request again"
            raise Refusal(502, "engine_lost", message)
        record.failovers += 1
        if stream and text:
            tokens = await self._services.counter.count_text(text, record.model)
            stream.resumed_tokens += tokens
            if request.limit is not None:
                request.cap_replies(max(1, request.limit - tokens))
