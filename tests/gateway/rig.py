"""A gateway in this process, before stand-ins for engines."""

import asyncio
import contextlib
import itertools
import json
import socket

from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer

from kvtier.core.errors import PermissionDenied
from kvtier.core.owners import read_owner
from kvtier.gateway import server
from kvtier.gateway.apis.base import content_of
from kvtier.gateway.config import Config
from kvtier.gateway.processes.shared import SharedMemory

SECRET = "s" * 32
CHAT = "/v1/chat/completions"
REPLACED = ("large", "keys", "open")
LIMITED = {plan: [f"{plan}-{number}" for number in range(16)] for plan in ("slow", "one")}
TENANTS = ("acme", "guest", *LIMITED["slow"], *LIMITED["one"])


def words(body):
    """The stand-in's tokenizer. Its template adds 5 tokens to a message."""
    said = [body.get(name) for name in ("messages", "input", "prompt")]
    return len(content_of(said).text.split()) + 5 * len(body.get("messages", ()))


def chat(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": text} for text in texts]


def with_fallback(daemon, model):
    """The ladder lets `small` stand in for each of `REPLACED`, which are for one test each."""
    large = {"model": model, "daemon": daemon.address, "slots": 1}
    return large, large | {"model": "small"}


def owner_of(body):
    return read_owner(body.get("kv_transfer_params"), body.get("cache_salt"), SECRET.encode())


class Engine:
    """Answers with what it was sent. A prompt with `hold` waits for `go`, in a stream midway."""

    def __init__(self, name, model):
        self.cards = [{"id": model, "max_model_len": 8192}]
        self.name, self.go, self.seen, self.counted = name, asyncio.Event(), asyncio.Queue(), []
        self.state, self.secret, self.deltas = (
            "up",
            SECRET,
            [{"content": "one "}, {"content": "two "}],
        )
        self._transports, self._has_answered_last = [], False

    def die(self, how="crash"):
        """It may also `fail` in good form, as vLLM does when only its core dies, or `hang`.

        One that hangs first answers the probe that may be on its way.
        """
        self.state = how
        if how == "crash":
            for transport in self._transports:
                transport.abort()
        elif how == "fail":
            self.go.set()

    async def handle(self, request):
        if self.state == "hang":
            if request.path.endswith("/health") and not self._has_answered_last:
                self._has_answered_last = True
                return web.Response()
            await asyncio.Event().wait()
        if self.state != "up" or request.method == "GET":
            return web.json_response(
                {"data": self.cards}, status=200 if self.state == "up" else 503
            )
        body = await request.json()
        if request.path.endswith(("tokenize", "/count_tokens")):
            self.counted.append(body)
            return web.json_response({"count": words(body)})
        if body.get("prompt") == [1]:
            with contextlib.suppress(PermissionDenied):
                return web.json_response(
                    read_owner(body["kv_transfer_params"], None, self.secret.encode())._asdict()
                )
            return web.json_response({"kv_transfer_params": {"kvtier_error": "not signed"}})
        self._transports.append(request.transport)
        self.seen.put_nowait(body := body | {"engine": self.name})
        said = json.dumps([body.get(name) for name in ("messages", "input", "prompt")])
        holds = "hold" in said
        if "refuse" in said:
            return web.json_response({"error": {"message": "too long"}}, status=400)
        usage = {"prompt_tokens": words(body), "completion_tokens": 2}
        if body.get("stream"):
            return await self._stream(request, body, usage, holds)
        if holds:
            await self.go.wait()
        if self.state == "fail":
            return web.json_response({"error": {}}, status=500)
        output = [{"role": "assistant", "content": f"reply of {self.name}"}]
        return web.json_response(body | {"usage": usage, "status": "completed", "output": output})

    async def _stream(self, request, body, usage, holds):
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)

        async def send(data):
            await stream.write(f"data: {json.dumps({'id': self.name} | data)}\n\n".encode())

        for delta in ({"role": "assistant"}, self.deltas[0]):
            await send({"choices": [{"delta": delta}]})
        await stream.write(b"data: ")
        if holds:
            await self.go.wait()
        last = {"choices": [{"delta": self.deltas[1], "finish_reason": "stop"}]}
        last = {"error": {"code": 500}} if self.state == "fail" else {"id": self.name} | last
        await stream.write(f"{json.dumps(last)}\n\n".encode())
        if body["stream_options"]["include_usage"]:
            await send({"choices": [], "usage": usage})
        await stream.write(b"data: [DONE]\n\n")
        return stream


class Gateway:
    def __init__(self, client, engines, model, log):
        self.client, self.engines, self._model, self._log = client, engines, model, log
        self.posts = []

    def post(self, text="hi", key="acme", session=None, path=CHAT, **body):
        headers = {"Authorization": f"Bearer {key}"} | (
            {"X-Session-Id": session} if session else {}
        )
        prompt = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {}
        body = {"model": self._model} | prompt | body
        self.posts.append(asyncio.ensure_future(self.client.post(path, json=body, headers=headers)))
        return self.posts[-1]

    async def sent(self, *arguments, **options):
        """What an engine got."""
        answer = await self.post(*arguments, **options)
        assert answer.ok, await answer.text()
        return await answer.json()

    async def call(self, method, path, key="acme"):
        answer = await self.client.request(method, path, headers={"X-Api-Key": key})
        return answer.status, await answer.json()

    async def holder(self):
        """The engine that has been sent a request."""
        await until(lambda: any(not engine.seen.empty() for engine in self.engines))
        engine = next(engine for engine in self.engines if not engine.seen.empty())
        engine.seen.get_nowait()
        return engine

    async def overload(self, daemon):
        """Fills the only slot until the ladder is at its top. Gives the request that holds it."""
        holder = self.post("hold")
        await until(lambda: (now := daemon.model(self._model))["step"] == 7 and now["held_slots"])
        return holder

    async def finish(self):
        for engine in self.engines:
            engine.go.set()
        for post in self.posts:
            post.cancel()
        await asyncio.gather(*self.posts, return_exceptions=True)
        await self.client.close()

    async def logged(self, answer):
        def lines():
            found = map(json.loads, self._log.read_text().splitlines())
            return [it for it in found if it["request_id"] == answer.headers["X-Request-Id"]]

        await until(lines)
        return lines()[-1]


@contextlib.asynccontextmanager
async def behind(folder, port, backends, settings):
    """Gives the callers' side of a gateway that is yet to listen at `port`, and its settings."""
    engines, app = (
        [Engine(str(n), it["model"]) for n, it in enumerate(backends)],
        web.Application(client_max_size=2**28),
    )
    for engine in engines:
        app.router.add_route("*", f"/{engine.name}/{{path:.*}}", engine.handle)
    async with TestServer(app) as stand_in, ClientSession(f"http://127.0.0.1:{port}") as client:
        urls = [{"url": str(stand_in.make_url(f"/{engine.name}"))} for engine in engines]
        yield (
            Gateway(client, engines, backends[0]["model"], folder / "log"),
            {
                "keys": {tenant: tenant for tenant in TENANTS},
                # No test waits for these to pass, and a loaded machine must not make them.
                "patience_seconds": 600,
                "engine_timeout_seconds": 600,
                "request_log": str(folder / "log"),
                "backends": [it | url for it, url in zip(backends, urls, strict=True)],
                **settings,
            },
        )


@contextlib.asynccontextmanager
async def gateway(folder, *backends, **settings):
    """Its main process alone, which can serve any request."""
    with (
        socket.create_server(("127.0.0.1", 0)) as own,
        contextlib.closing(SharedMemory(1)) as shared,
    ):
        async with behind(folder, own.getsockname()[1], backends, settings) as (it, config):
            it.inside = server.Gateway(Config(**config), shared)
            async with server.serving(it.inside, [own]):
                try:
                    yield it
                finally:
                    await it.finish()


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


@contextlib.contextmanager
def closed_gate(daemon):
    daemon.set_gate("closed")
    try:
        yield
    finally:
        daemon.set_gate("auto")
