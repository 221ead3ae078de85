"""The example gateway, between a real daemon and a stand-in for an engine."""

import asyncio
import contextlib
import itertools
import json
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

import kvtier
from examples.gateway.config import Config, read_config
from examples.gateway.server import make_app
from kvtier.engines.vllm.sessions import stored_session_id
from tests.server.admission.conftest import CapacityDaemon
from tests.support.kv import SPEC, save

LADDER = {
    "cap_output": {"trigger": 0.2, "tokens": 16},
    "cap_context": {"trigger": 0.2, "tokens": 100},
    "features_off": {"trigger": 0.2, "features": ["tools", "n"]},
    "fallback": {"trigger": 0.2, "models": [{"name": "small", "replaces": ["large"]}]},
    "close_gate": False,
}


@pytest.fixture(scope="module")
def daemon():
    daemon = CapacityDaemon(
        ladder=json.dumps(LADDER),
        ladder_window="0.1s",
        queue_length=1,
        plans=json.dumps({"top": {"class": "premium"}, "slow": {"rate": "1/h"}}),
        tenants=json.dumps({"acme": {"plan": "top"}, "snail": {"plan": "slow"}}),
    )
    yield daemon.start()
    daemon.close()


class Engine:
    """Answers with what it was sent, once it is let go."""

    def __init__(self):
        self.go, self.seen = asyncio.Event(), asyncio.Queue()

    async def complete(self, request):
        body = await request.json() | {"engine": request.match_info["name"]}
        self.seen.put_nowait(body)
        if body["messages"][-1]["content"] == "hold":
            await self.go.wait()
        if body.get("stream"):
            text = f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n"
            return web.Response(text=text, content_type="text/event-stream")
        return web.json_response(body)


@contextlib.asynccontextmanager
async def gateway(*backends):
    engine, app = Engine(), web.Application()
    app.router.add_post("/{name}/v1/chat/completions", engine.complete)
    async with TestServer(app) as server:
        config = Config(
            keys={tenant: tenant for tenant in ("acme", "snail", "guest")},
            backends=[it | {"url": str(server.make_url(f"/{n}"))} for n, it in enumerate(backends)],
        )
        async with TestClient(TestServer(make_app(config))) as client:

            def post(text="hi", key="acme", session=None, **body):
                headers = {"Authorization": f"Bearer {key}"}
                headers |= {"X-Session-Id": session} if session else {}
                messages = [{"role": "user", "content": text}]
                body = {"model": backends[0]["model"], "messages": messages} | body
                request = client.post("/v1/chat/completions", json=body, headers=headers)
                return asyncio.ensure_future(request)

            yield post, engine
            engine.go.set()


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


def test_queue_notices_refusals_and_hanging_up(daemon):
    async def scenario():
        async with gateway({"model": "m", "daemon": daemon.address, "slots": 1}) as (post, engine):
            first = post("hold")
            await engine.seen.get()
            quitter = await post(stream=True)
            quitter.close()
            await until(lambda: not any(daemon.model("m")["waiting"].values()))
            queued = await post("next", stream=True, session="s")
            notice = (await queued.content.readline()).decode()
            assert json.loads(notice.removeprefix(": queue "))["place"] == 1
            refused = await post("one too many", key="guest")
            assert (refused.status, (await refused.json())["error"]["code"]) == (429, "overloaded")
            assert int(refused.headers["Retry-After"]) >= 1
            engine.go.set()
            assert (await first).status == 200
            assert (await queued.text()).endswith("data: [DONE]\n\n")
            assert (await engine.seen.get())["kv_transfer_params"] == {"session_id": "4:acme/s"}
            await until(lambda: daemon.model("m")["held_slots"] == 0)

    asyncio.run(scenario())


def test_caps_features_and_the_fallback_model(daemon):
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    sizes = [30, 300, 30, 30, 30, 30]
    messages = [{"role": it, "content": "x" * size} for it, size in zip(roles, sizes, strict=True)]
    wish = {"messages": messages, "max_tokens": 500, "tools": [{}], "tool_choice": "auto", "n": 2}
    large = {"model": "large", "daemon": daemon.address, "slots": 1}

    async def scenario():
        async with gateway(large, large | {"model": "small"}) as (post, engine):
            calm = await (await post(key="guest", session="s", **wish)).json()
            assert wish.items() <= calm.items()
            assert (calm["model"], calm["engine"]) == ("large", "0")
            holder = post("hold")
            await until(
                lambda: (model := daemon.model("large"))["step"] == 7 and model["held_slots"]
            )
            busy = await (await post(key="guest", session="s", **wish)).json()
            assert (busy["model"], busy["engine"], busy["max_tokens"]) == ("small", "1", 16)
            assert busy["messages"] == [messages[0], *messages[3:]]
            # A shortened conversation replaces no history, but still finds its tenant's KV.
            assert "kv_transfer_params" not in busy and busy["cache_salt"] == calm["cache_salt"]
            assert not {"tools", "tool_choice", "n"} & busy.keys()
            several = await (await post(key="guest", session="s", best_of=4)).json()
            assert several["kv_transfer_params"] == calm["kv_transfer_params"]
            assert several["max_tokens"] == 4
            assert (await post("x" * 900, key="guest")).status == 400
            engine.go.set()
            assert (await holder).status == 200

    asyncio.run(scenario())


def test_bad_requests_and_limits_get_their_statuses(daemon):
    async def scenario():
        async with gateway({"model": "any", "daemon": daemon.address}) as (post, _):
            for status, request in [
                (401, {"key": "wrong"}),
                (404, {"model": "missing"}),
                (400, {"messages": []}),
                (400, {"messages": [{"content": 3}]}),
                (400, {"max_tokens": -1}),
                (400, {"cache_salt": ["a"]}),
                (400, {"session": "s" * 2000}),
                (200, {"key": "snail"}),
                (429, {"key": "snail"}),
            ]:
                assert (answer := await post(**request)).status == status
            assert 3000 < int(answer.headers["Retry-After"]) <= 3600

    asyncio.run(scenario())


def test_the_node_that_locate_ranks_first_serves_unless_it_is_down(daemon, monkeypatch):
    down, alias = f"unix://{daemon.folder}/none", f"unix://{daemon.folder}/./sock"
    ranking = []

    async def locate(self, session_id, timeout):
        return [kvtier.Location(address, 0.0, 0) for address in ranking]

    monkeypatch.setattr(kvtier.AsyncClient, "locate", locate)

    async def scenario():
        nodes = [down, daemon.address, alias]
        async with gateway(*({"model": "any", "daemon": it} for it in nodes)) as (post, _):
            for order, engine in [((1, 2), "1"), ((2, 1), "2"), ((0, 2, 1), "2")]:
                ranking[:] = [nodes[at] for at in order]
                assert (await (await post()).json())["engine"] == engine
        async with gateway({"model": "any", "daemon": down, "slots": 1}) as (post, _):
            assert (await post()).status == 200

    asyncio.run(scenario())


def test_no_field_of_a_request_reaches_what_another_tenant_has_stored(daemon):
    def showing(uuid):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {}, "uuid": uuid}]}]

    def uuid_in(body):
        return body["messages"][0]["content"][0]["uuid"]

    async def scenario():
        async with gateway({"model": "any", "daemon": daemon.address}) as (post, _):

            async def sent(**request):
                return await (await post(**request)).json()

            acme = await sent(session="s", messages=showing("cat"))
            again = await sent(messages=showing("cat"))
            assert (again["cache_salt"], uuid_in(again)) == (acme["cache_salt"], uuid_in(acme))
            theirs = acme["kv_transfer_params"]
            copied = {"kv_transfer_params": theirs, "ec_transfer_params": theirs, **theirs}
            salts = [acme["cache_salt"], (await sent(cache_salt="own"))["cache_salt"]]
            for salt in (None, "acme", "own", acme["cache_salt"]):
                for uuid in ("cat", uuid_in(acme)):
                    guest = await sent(
                        key="guest",
                        cache_salt=salt,
                        messages=showing(uuid),
                        vllm_xargs=copied | {"kept": 1},
                        session_params=theirs,
                        **copied,
                    )
                    assert "acme" not in json.dumps(guest) and guest["vllm_xargs"] == {"kept": 1}
                    assert uuid_in(guest) != uuid_in(acme)
                salts.append(guest["cache_salt"])
            assert len(set(salts)) == len(salts)

    asyncio.run(scenario())


@contextlib.contextmanager
def closed_gate(daemon):
    daemon.set_gate("closed")
    try:
        yield
    finally:
        daemon.set_gate("auto")


def test_admission_knows_a_session_by_the_id_that_the_engine_stores(daemon):
    async def scenario():
        async with gateway({"model": "any", "daemon": daemon.address}) as (post, _):
            salt = (await (await post(key="guest")).json())["cache_salt"]
            save(daemon.cache(SPEC), stored_session_id("5:guest/stored", salt), [1, 2, 3])
            with closed_gate(daemon):
                sent = await (await post(key="guest", session="stored")).json()
                assert sent["kv_transfer_params"] == {"session_id": "5:guest/stored"}
                assert (await post(key="guest", session="other")).status == 429
                assert (await post(key="acme", session="stored")).status == 429

    asyncio.run(scenario())


def test_two_who_open_with_the_same_words_are_two_conversations(daemon, monkeypatch):
    admitted, admit = [], kvtier.AsyncCache.admit

    def noting(self, session_id, *arguments, **options):
        admitted.append(session_id)
        return admit(self, session_id, *arguments, **options)

    monkeypatch.setattr(kvtier.AsyncCache, "admit", noting)

    async def scenario():
        async with gateway({"model": "any", "daemon": daemon.address}) as (post, _):

            async def say(*texts, key="guest"):
                roles = itertools.cycle(["user", "assistant"])
                messages = [{"role": next(roles), "content": text} for text in texts]
                answer = await post(key=key, messages=messages)
                assert "kv_transfer_params" not in await answer.json()
                return admitted[-1] if answer.ok else answer.status

            both = {await say("Hello"), await say("Hello")}
            examples = {await say("2+2", "4", "3+3"), await say("2+2", "4", "3+3")}
            assert len(both | examples) == 4
            with closed_gate(daemon):
                assert await say("Hello") == await say("Hello", "Hi", "?", key="acme") == 429
                ann, bob = await say("Hello", "Hi", "I am Ann"), await say("Hello", "Hi", "Bob")
                assert {ann, bob} == both
                assert await say("Hello", "Hi", "Bob", "Hi, Bob", "Bye") == bob
                # A retry, and a reply that was sent back without its reasoning.
                for reply in ("<think></think>Hi", "Hi"):
                    assert await say("Hello", reply, "I am Ann", "Hi, Ann", "Bye") == ann

    asyncio.run(scenario())


def test_an_empty_key_is_refused():
    with pytest.raises(ValueError, match="at least 1 character"):
        Config(keys={"": "acme"}, backends=[{"model": "m", "url": "http://127.0.0.1"}])


def test_the_sample_config_is_valid():
    assert len(read_config(Path("examples/gateway/gateway.toml")).backends) == 2
