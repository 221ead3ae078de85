"""On every route, a request reaches its own tenant's session and nothing else."""

import asyncio
import json

import pytest

from kvtier.core.errors import PermissionDenied
from kvtier.core.owners import UNSTORED_SALT, Owner
from kvtier.core.salts import response_list_id, shortened_id
from kvtier.gateway.apis import APIS
from kvtier.wire.v1 import admin_pb2 as pb
from tests.gateway.rig import CHAT, closed_gate, owner_of, until

HI = [{"role": "user", "content": "hi"}]
RESPONSES = "/v1/responses"
BODIES = {
    CHAT: {},
    "/v1/chat/completions/batch": {"messages": [HI]},
    "/v1/completions": {"prompt": "hi"},
    RESPONSES: {"input": "hi", "store": False},
    "/v1/messages": {"messages": HI, "max_tokens": 5},
    "/inference/v1/generate": {"token_ids": [1, 2], "sampling_params": {}},
}
SCORING = {"/generative_scoring": {"query": "a", "items": ["b"]}, "/v1/systemone": {"state": "a"}}
COHERE = "/cohere/v2/chat"


async def test_each_route_is_signed_for_its_tenant_or_kept_out_of_kvtier(gateway, backend):
    assert {api.path for api in APIS} == {*BODIES, *SCORING, COHERE}
    async with gateway(backend) as it:
        for path, body in (BODIES | SCORING).items():
            acme, guest = [await it.sent(key=key, path=path, **body) for key in ("acme", "guest")]
            assert acme["cache_salt"] != guest["cache_salt"]
            assert acme["cache_salt"].startswith(UNSTORED_SALT) == (path in SCORING)
        for path, body in BODIES.items():
            sent = await it.sent(path=path, session="s", user="ann", **body)
            assert owner_of(sent) == Owner("s", "acme", "ann")
            # As vLLM's beam search hands it on.
            with pytest.raises(PermissionDenied, match="lost its tenant"):
                owner_of(sent | {"kv_transfer_params": None})
        assert (await it.post(path=COHERE, messages=HI)).status == 403
    async with gateway(backend, keys=None) as it:
        sent = await it.sent(path=COHERE, messages=HI, session="s", user="ann")
        assert owner_of(sent) == Owner("s", "", "ann")


async def test_a_session_id_is_honoured_wherever_it_stands_or_else_refused(gateway, backend):
    named = {"session_id": "s"}
    async with gateway(backend) as it:
        for place in (named, {"kv_transfer_params": named}, {"vllm_xargs": named}):
            assert owner_of(await it.sent(**place)).session == "s"
            assert owner_of(await it.sent(session="s", **place)).session == "s"
            clash = await it.post(session="other", **place)
            assert clash.status == 400 and "two sessions" in await clash.text()
        for request in (
            {"session_id": ""},
            {"session": "responses/x"},
            {"session": shortened_id("x")},
            {"session": response_list_id("x")},
            {"kv_transfer_params": {"session_id": 3}},
            {"path": "/v1/completions", "prompt": ["a", "b"], "session": "s"},
            {"path": "/generative_scoring", "session": "s"},
        ):
            assert (await it.post(**request)).status == 400


async def test_a_users_conversation_is_a_session_even_without_a_name(gateway, backend):
    later = [*HI, {"role": "assistant", "content": "ho"}, *HI]
    async with gateway(backend) as it:
        first = owner_of(await it.sent(user="ann"))
        assert first.session and owner_of(await it.sent(user="ann", messages=later)) == first
        assert owner_of(await it.sent(user="bob", messages=later)).session != first.session
        anthropic = await it.sent(path="/v1/messages", messages=HI, metadata={"user_id": "ann"})
        assert owner_of(anthropic).user == "ann"


async def test_no_field_of_a_request_reaches_what_another_tenant_has_stored(gateway, backend):
    def showing(uuid):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {}, "uuid": uuid}]}]

    def uuid_in(body):
        return body["messages"][0]["content"][0]["uuid"]

    async with gateway(backend) as it:
        acme = await it.sent(session="s", messages=showing("cat"))
        again = await it.sent(messages=showing("cat"))
        assert (again["cache_salt"], uuid_in(again)) == (acme["cache_salt"], uuid_in(acme))
        assert "cat" not in json.dumps(it.engines[0].counted)
        theirs = acme["kv_transfer_params"]
        generate = {"path": "/inference/v1/generate", "sampling_params": {}}
        for copied in (
            *(
                {name: theirs}
                for name in ("kv_transfer_params", "ec_transfer_params", "session_params")
            ),
            {"vllm_xargs": {"kv_transfer_params": theirs}},
            generate | {"sampling_params": {"extra_args": {"ec_transfer_params": theirs}}},
            {"priority": -1},
        ):
            assert (await it.post(key="guest", **copied)).status == 400
        salts = [acme["cache_salt"], (await it.sent(cache_salt="own"))["cache_salt"]]
        for salt in (None, "acme", "own", acme["cache_salt"]):
            for uuid in ("cat", uuid_in(acme)):
                guest = await it.sent(key="guest", cache_salt=salt, messages=showing(uuid))
                assert uuid_in(guest) != uuid_in(acme)
            salts.append(guest["cache_salt"])
        assert len(set(salts)) == len(salts)
        hashes = {"mm_hashes": {"image": [uuid_in(acme)]}}
        assert (await it.sent(key="guest", features=hashes, **generate))["features"] != hashes


async def test_a_stored_response_is_its_tenants_and_outlasts_gateway_and_engine(
    gateway, daemon, backend
):
    async with gateway(backend) as it:
        first = await it.sent(path=RESPONSES, input="one", user="eve", request_id="resp_mine")
        assert (await it.engines[0].seen.get())["store"] is False
        unstored = await it.sent(path=RESPONSES, input="one", store=False)
    path, after = f"{RESPONSES}/{first['id']}", {"previous_response_id": first["id"]}
    async with gateway(backend) as it:
        assert await it.call("GET", path) == (200, first)
        with closed_gate(daemon):
            second = await it.sent(path=RESPONSES, input="two", **after)
        assert [item["content"] for item in second["input"]] == ["one", "reply of 0", "two"]
        assert owner_of(second) == owner_of(first) and second["previous_response_id"] == first["id"]
        assert "previous_response_id" not in await it.engines[0].seen.get()

        assert (await it.post(path=RESPONSES, key="guest", input="two", **after)).status == 404
        for method, theirs in [("GET", path), ("DELETE", path), ("POST", f"{path}/cancel")]:
            assert (await it.call(method, theirs, key="guest"))[0] == 404
        assert (await it.call("GET", f"{RESPONSES}/{unstored['id']}"))[0] == 404

        assert [(await it.call(method, path))[0] for method in ("DELETE", "GET")] == [200, 404]
        hers = pb.DeleteSessionsRequest(tenant="acme", user="eve")
        listed = response_list_id(owner_of(first).session)
        deleted = daemon.call(hers, pb.DeleteSessionsResponse)["ids"]
        assert deleted == [f"responses/{second['id']}", listed]


async def test_without_a_daemon_a_response_says_that_it_is_not_stored(gateway, daemon, backend):
    async with gateway(backend | {"daemon": f"unix://{daemon.folder}/none"}) as it:
        response = await it.sent(path=RESPONSES, input="one")
        assert response["store"] is False
        assert (await it.call("GET", f"{RESPONSES}/{response['id']}"))[0] == 503


async def test_a_response_is_not_called_gone_while_a_daemon_is_down(gateway, daemon, backend):
    other = backend | {"daemon": f"unix://{daemon.folder}/none"}
    async with gateway(backend, other) as it:
        here = await it.sent(path=RESPONSES, input="one")
        assert (await it.call("GET", f"{RESPONSES}/{here['id']}"))[0] == 200
        for method in ("GET", "DELETE"):
            assert (await it.call(method, f"{RESPONSES}/resp_{'0' * 32}"))[0] == 503


async def test_responses_in_the_background_end_fail_or_are_cancelled(gateway, daemon, backend):
    async def start(text):
        queued = await it.sent(path=RESPONSES, input=text, background=True)
        assert queued["status"] == "queued"
        await it.holder()
        return f"{RESPONSES}/{queued['id']}"

    async def ending(path):
        while (status := (await it.call("GET", path))[1]["status"]) == "queued":
            pass
        return status

    async with gateway(backend) as it:
        assert await ending(await start("hi")) == "completed"
        assert await ending(await start("refuse")) == "failed"
        path = await start("hold")
        assert (await it.call("POST", f"{path}/cancel"))[1]["status"] == "cancelled"
        await until(lambda: daemon.model(backend["model"])["held_slots"] == 0)
        assert await ending(path) == "cancelled"
        path = await start("hold")
        assert (await it.call("DELETE", path))[0] == 200
        await until(lambda: daemon.model(backend["model"])["held_slots"] == 0)
        assert (await it.call("GET", path))[0] == 404
        path = await start("hold")
        # Or the rig would let the engine answer, in a race with the gateway's stop.
        it.engines[0].go = asyncio.Event()
    async with gateway(backend) as it:
        assert await ending(path) == "failed"
