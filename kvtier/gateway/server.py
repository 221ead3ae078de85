"""The gateway's routes."""

import asyncio
import contextlib
import dataclasses
import json
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import NamedTuple

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

import kvtier
from kvtier.core.errors import StartupError
from kvtier.core.limits import check_name
from kvtier.core.owners import SECRET_VARIABLE, read_secret
from kvtier.gateway.apis import APIS
from kvtier.gateway.apis.anthropic import COUNT_PATH
from kvtier.gateway.apis.base import ApiRequest, Json, encode
from kvtier.gateway.apis.openai import Response
from kvtier.gateway.backends import Backends
from kvtier.gateway.bodies import MAX_BODY_BYTES, is_light, read_body
from kvtier.gateway.config import Config, key_digest, listed_digest
from kvtier.gateway.errors import CallerLeft, EngineLost, Refusal, invalid
from kvtier.gateway.monitoring import Metrics, Record, RequestLog
from kvtier.gateway.processes.relay import ForMain, MainProcess
from kvtier.gateway.processes.shared import SharedMemory
from kvtier.gateway.reply import Reply
from kvtier.gateway.responses import Responses, ResponseStore, homed_id
from kvtier.gateway.routing import Router, no_engine
from kvtier.gateway.sessions import Sessions
from kvtier.gateway.sizes import PromptCounter, ReplyLengths
from kvtier.gateway.turn import Services, Turn

_SHUTDOWN_SECONDS = 60.0
_COUNTING_PATHS = ("/tokenize", "/detokenize", COUNT_PATH)


class Call(NamedTuple):
    http: web.Request
    reply: Reply
    record: Record


_Handler = Callable[[Call], Awaitable[web.StreamResponse]]


class _Counting(ApiRequest):
    """A request on a route that computes no KV."""

    messages_field = None


@contextlib.asynccontextmanager
async def serving(gateway: "Gateway", listeners: list[socket.socket]) -> AsyncIterator[None]:
    """Leaving waits for the requests under way."""
    runner = web.AppRunner(
        _make_app(gateway),
        access_log=None,
        # aiohttp waits that long twice before it cancels a handler.
        shutdown_timeout=_SHUTDOWN_SECONDS / 2,
        # A caller that hangs up cancels its handler, which gives its place or its slot back.
        handler_cancellation=True,
    )
    await runner.setup()
    try:
        for listener in listeners:
            await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        yield
    finally:
        await runner.cleanup()


def _make_app(gateway: "Gateway") -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.cleanup_ctx.append(gateway.running)
    for path in ("/health", "/healthz"):
        app.router.add_get(path, gateway.health)
    app.router.add_get("/metrics", gateway.scrape)
    routes: list[tuple[str, str, _Handler]] = [
        *(("POST", api.path, partial(gateway.generate, api)) for api in APIS),
        *(("POST", path, gateway.pass_on) for path in _COUNTING_PATHS),
        ("GET", "/v1/models", gateway.models),
        ("GET", "/v1/models/{id:.+}", gateway.models),
        ("GET", "/v1/responses/{id}", gateway.stored_response),
        ("DELETE", "/v1/responses/{id}", gateway.delete_response),
        ("POST", "/v1/responses/{id}/cancel", gateway.cancel_response),
        ("*", "/{other:.*}", gateway.unknown),
    ]
    for method, path, handler in routes:
        app.router.add_route(
            method,
            path,
            partial(gateway.handle, path.replace(":.+", "").replace(":.*", ""), handler),
        )
    return app


def _key_in(http: web.Request) -> str:
    bearer = http.headers.get("Authorization", "").partition(" ")[2]
    return key_digest((http.headers.get("X-Api-Key") or bearer).strip())


class Gateway:
    def __init__(
        self, config: Config, shared: SharedMemory, main: MainProcess | None = None
    ) -> None:
        """Without `main`, this is the main process."""
        secret = None if config.keys is None else read_secret(os.environ)
        if config.keys is not None and secret is None:
            raise StartupError(
                f"with [keys], the gateway and its engines need the same {SECRET_VARIABLE} in "
                "their environment; make one with `openssl rand -hex 32`"
            )
        self.use_keys(config)
        self._main = main
        self._cpu_seconds = shared.number()
        self._backends = backends = Backends(config, secret, shared)
        self.metrics = Metrics(backends, self._cpu_seconds)
        self._log = RequestLog(None if main else config.request_log)
        self._responses = Responses(ResponseStore(backends, self._weigh))
        self._services = Services(
            Sessions(secret, shared),
            PromptCounter(backends, shared),
            ReplyLengths(),
            Router(backends, config.patience_seconds),
        )

    def use_keys(self, config: Config) -> None:
        self._config = config
        self._tenants = {listed_digest(key): tenant for key, tenant in (config.keys or {}).items()}

    def note(self, line: str) -> None:
        """Logs and counts a request that has ended, in any process."""
        if self._main is not None:
            self._main.note(line)
        else:
            self.metrics.observe(json.loads(line))
            self._log.write(line)

    async def running(self, _: web.Application) -> AsyncIterator[None]:
        with contextlib.closing(self._log):
            async with self._backends.running():
                yield
                await self._responses.close()

    async def health(self, _: web.Request) -> web.Response:
        """It needs no key, so it names nothing. A daemon's outage is none of the service."""
        found = {
            "engines": [bool(engine.is_up) for engine in self._backends.engines],
            "daemons": [daemon.is_up for daemon in self._backends.daemons.values()],
        }
        counts = {name: {"up": sum(are_up), "all": len(are_up)} for name, are_up in found.items()}
        is_whole = all(count["up"] == count["all"] for count in counts.values())
        is_sound = is_whole and not any(engine.problem for engine in self._backends.engines)
        state = "ok" if is_sound else "degraded" if counts["engines"]["up"] else "down"
        return web.json_response(
            {"status": state, **counts}, status=503 if state == "down" else 200
        )

    async def scrape(self, http: web.Request) -> web.StreamResponse:
        key = self._config.monitor_key
        if _key_in(http) != listed_digest(key) if key else self._config.keys is not None:
            return web.Response(status=401, text="/metrics needs the gateway's monitor_key\n")
        if self._main is not None:
            return await self._main.relay(http)
        text = generate_latest(self.metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def handle(self, route: str, handler: _Handler, http: web.Request) -> web.StreamResponse:
        record = Record(route, tenant=self._tenants.get(_key_in(http)))
        call = Call(http, Reply(http, record), record)

        async def authorised() -> web.StreamResponse:
            if record.tenant is None and self._config.keys is not None:
                raise Refusal(401, "invalid_api_key", "the API key is missing or unknown")
            if (name := http.headers.get("X-Session-Id")) is not None:
                check_name("the session's id", name)
            return await handler(call)

        try:
            return await self._recorded(call, authorised)
        except ForMain:
            assert self._main is not None
        return await self._main.relay(http)

    def _leave_to_main(self) -> None:
        if self._main is not None:
            raise ForMain

    def _weigh(self, data: bytes) -> None:
        if self._main is not None and not is_light(data):
            raise ForMain

    async def _recorded(
        self, call: Call, run: Callable[[], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        record, is_served = call.record, True
        try:
            try:
                response = await run()
                record.status = record.status or response.status
                return response
            except kvtier.Error as error:
                refusal = Refusal.of(error)
            except Refusal as error:
                refusal = error
            except RecursionError:
                refusal = invalid("the body is nested too deeply")
            record.status, record.error = refusal.status, refusal.code
            return await call.reply.fail(refusal)
        except ForMain:
            is_served = False
            raise
        except (CallerLeft, asyncio.CancelledError) as error:
            # OpenAI's client hangs up once it has read the last event.
            record.status = record.status or (499 if record.usage is None else 200)
            if isinstance(error, asyncio.CancelledError):
                raise
            if call.http.transport is not None:
                call.http.transport.abort()
            return call.reply.stream or web.Response()
        finally:
            self._cpu_seconds.own = time.process_time()
            if is_served:
                record.status = record.status or 500
                self.note(record.line())

    async def generate(self, api: type[ApiRequest], call: Call) -> web.StreamResponse:
        record, sessions = call.record, self._services.sessions
        self._services.router.check_rate(record.tenant)
        request = api(await read_body(call.http, self._weigh))
        record.model = self._model(request)
        sessions.confine_media(request, record.tenant)
        previous = None
        if isinstance(request, Response):
            if request.options.background:
                self._leave_to_main()
            previous = await self._responses.expand(request, record.tenant)
        session = sessions.find(request, record.tenant, call.http.headers.get("X-Session-Id"))
        if previous is not None:
            session = session._replace(user=session.user or previous["user"])
            if not session.is_named:
                name, is_named = previous["session"], previous["is_named"]
                session = session._replace(name=name, is_named=is_named, is_returning=True)
        record.session_id = session.id
        if isinstance(request, Response):
            session = session._replace(has_response=bool(previous) or request.is_stored)
            record.request_id = homed_id(record.request_id, session)
            queued = self._responses.prepare(request, session, record.request_id)
            if request.options.background:
                later = call._replace(record=dataclasses.replace(record))
                turn = Turn(self._services, request, session, later.reply, later.record)
                await self._responses.start(request, queued, partial(self._unattended, later, turn))
                return call.reply.whole(encode(queued))
        return await Turn(self._services, request, session, call.reply, record).run()

    async def _unattended(self, call: Call, turn: Turn) -> Json | None:
        response = await self._recorded(call, turn.run)
        assert isinstance(response, web.Response)
        return (
            None if response.status == 200 else {"code": "server_error", "message": response.text}
        )

    async def pass_on(self, call: Call) -> web.Response:
        router, tenant = self._services.router, call.record.tenant
        router.check_rate(tenant)
        request = _Counting(await read_body(call.http, self._weigh))
        model = call.record.model = self._model(request)
        self._services.sessions.confine_media(request, tenant)
        async with await router.permit(tenant) or contextlib.nullcontext():
            for engine in self._backends.least_busy(model)[:2]:
                with contextlib.suppress(EngineLost):
                    async with engine.open(call.record.route, request.body) as answer:
                        data = await answer.read()
                    return call.reply.whole(data, answer.status, answer.content_type)
        raise no_engine(model)

    async def models(self, call: Call) -> web.Response:
        cards: dict[str, Json] = {}
        for engine in self._backends.engines:
            card = {"id": engine.model, "object": "model", "created": 0, "owned_by": "kvtier"}
            shown = ("created", "owned_by", "max_model_len")
            cards.setdefault(engine.model, card).update(
                (name, engine.card[name]) for name in shown if name in engine.card
            )
        if (name := call.http.match_info.get("id")) is None:
            return call.reply.whole(encode({"object": "list", "data": [*cards.values()]}))
        return call.reply.whole(encode(cards[self._known(name)]))

    async def stored_response(self, call: Call) -> web.Response:
        if call.http.query.get("stream", "").lower() == "true":
            raise invalid("a stored response is not streamed")
        found = await self._responses.store.read(call.record.tenant, call.http.match_info["id"])
        return call.reply.whole(encode(found["response"]))

    async def delete_response(self, call: Call) -> web.Response:
        self._leave_to_main()
        response_id = call.http.match_info["id"]
        await self._responses.delete(call.record.tenant, response_id)
        return call.reply.whole(encode({"id": response_id, "object": "response", "deleted": True}))

    async def cancel_response(self, call: Call) -> web.Response:
        self._leave_to_main()
        response = await self._responses.cancel(call.record.tenant, call.http.match_info["id"])
        return call.reply.whole(encode(response))

    async def unknown(self, _: Call) -> web.Response:
        paths = ", ".join(api.path for api in APIS)
        raise Refusal(404, "unknown_route", f"the gateway generates on POST to {paths}")

    def _model(self, request: ApiRequest) -> str:
        if request.fields.model is None and len(self._backends.nodes) > 1:
            raise invalid("model: name one of those in /v1/models")
        return self._known(request.fields.model or next(iter(self._backends.nodes)))

    def _known(self, model: str) -> str:
        if model not in self._backends.nodes:
            raise Refusal(404, "model_not_found", f"no backend serves {model!r:.200}")
        return model
