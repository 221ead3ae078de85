"""Admits each request, and passes it on as its ticket advises."""

import contextlib
import hashlib
import logging
import time
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web
from pydantic import ValidationError

import kvtier

from .backends import Backend, Backends
from .chat import Chat, TooLong
from .config import Config
from .reply import Reply
from .sessions import Session, Sessions

log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 32 * 2**20
_USUAL_OUTPUT_TOKENS = 512
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=600)


def make_app(config: Config) -> web.Application:
    gateway = Gateway(config)
    app = web.Application(client_max_size=_MAX_BODY_BYTES)
    app.cleanup_ctx.append(gateway.running)
    app.router.add_post("/v1/chat/completions", gateway.complete)
    app.router.add_get("/v1/models", gateway.models)
    return app


def _digest(key: str) -> bytes:
    """Keys are looked up by hash, so that the time taken tells nothing of them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Gateway:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._tenants = {_digest(key): tenant for key, tenant in (config.keys or {}).items()}
        self._backends = Backends()
        self._sessions = Sessions()

    async def running(self, _: web.Application) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as cleanup:
            # Admission is the limit on connections.
            http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=_TIMEOUT)
            self._http = await cleanup.enter_async_context(http)
            for backend in self._config.backends:
                await self._backends.add(backend, cleanup)
            yield

    async def models(self, _: web.Request) -> web.Response:
        models = [{"id": name, "object": "model"} for name in self._backends.by_model]
        return web.json_response({"object": "list", "data": models})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        reply = Reply(request)
        key = request.headers.get("Authorization", "").partition(" ")[2].strip()
        tenant = self._tenants.get(_digest(key))
        if tenant is None and self._config.keys is not None:
            return await reply.fail(401, "invalid_api_key", "the API key is missing or unknown")
        try:
            chat = Chat.model_validate_json(await request.read())
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "the body"
            return await reply.fail(400, "invalid_request", f"{where}: {problem['msg']}")
        if chat.model not in self._backends.by_model:
            return await reply.fail(404, "model_not_found", f"no backend serves {chat.model!r}")
        try:
            session = self._sessions.find(chat, tenant, request.headers.get("X-Session-Id"))
            return await self._serve(chat, session, tenant, reply)
        except kvtier.Overloaded as error:
            return await reply.fail(429, "overloaded", str(error), error.retry_after)
        except kvtier.PermissionDenied as error:
            return await reply.fail(403, "permission_denied", str(error))
        except (kvtier.InvalidArgument, TooLong) as error:
            return await reply.fail(400, "invalid_request", str(error))
        except aiohttp.ClientError as error:
            log.warning("a backend failed: %s", error)
            return await reply.fail(502, "backend_error", "the model's server failed")

    async def _serve(
        self, chat: Chat, session: Session, tenant: str | None, reply: Reply
    ) -> web.StreamResponse:
        backend, ticket = await self._admit(chat, session.id, tenant, reply)
        async with ticket or contextlib.nullcontext():
            self._sessions.admitted(chat, session)
            body = chat.body(ticket)
            if len(body["messages"]) < len(chat.messages):
                # What is left of the conversation must not replace its stored history.
                session = session._replace(engine_id=None)
            session.confine(body)
            if body["model"] not in self._backends.by_model:
                message = f"the fallback model {body['model']!r} has no backend"
                return await reply.fail(502, "backend_error", message)
            backend = self._backends.serving(body["model"], session.id, backend)
            url = f"{backend.config.url.rstrip('/').removesuffix('/v1')}/v1/chat/completions"
            async with self._http.post(url, json=body) as answer:
                return await reply.relay(answer)

    async def _admit(
        self, chat: Chat, session_id: str, tenant: str | None, reply: Reply
    ) -> tuple[Backend, kvtier.AsyncTicket | None]:
        backends = await self._backends.ranked(chat.model, session_id)
        end, refusal = time.monotonic() + self._config.patience_seconds, None
        for backend in backends:
            try:
                return backend, await backend.cache.admit(
                    session_id,
                    chat.tokens,
                    output_tokens=chat.replies * (chat.output_tokens or _USUAL_OUTPUT_TOKENS),
                    images=chat.has_images,
                    tenant=tenant,
                    on_wait=reply.notice if chat.stream else None,
                    timeout=max(0.0, end - time.monotonic()),
                )
            except kvtier.Overloaded as error:
                refusal = refusal or error
            except kvtier.Unavailable as error:
                log.warning("%s", error)
        if refusal:
            raise refusal
        # The engines work without their cache, so an outage of it is none of the service.
        return backends[0], None
