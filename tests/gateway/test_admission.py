"""Tickets: what they reserve, where they are got, and how their advice changes a request."""

import json
from types import SimpleNamespace

import pytest

import kvtier
from kvtier.client.connectors.tenants import for_tenant
from kvtier.gateway import routing
from kvtier.gateway.routing import Router, Wish
from tests.gateway.rig import chat, closed_gate, owner_of, until, with_fallback, words
from tests.support.kv import SPEC


async def test_queue_notices_refusals_and_hanging_up(gateway, daemon, backend):
    def model():
        return daemon.model(backend["model"])

    async with gateway(backend | {"slots": 1}) as it:
        first = it.post("hold")
        engine = await it.holder()
        quitter = await it.post(stream=True)
        quitter.close()
        assert (await it.logged(quitter))["status"] == 499
        await until(lambda: not any(model()["waiting"].values()))
        queued = await it.post("next", stream=True, session="s")
        notice = (await queued.content.readline()).decode()
        assert json.loads(notice.removeprefix(": queue "))["place"] == 1
        refused = await it.post("one too many", key="guest")
        assert (refused.status, (await refused.json())["error"]["code"]) == (429, "overloaded")
        assert int(refused.headers["Retry-After"]) >= 1
        engine.go.set()
        assert (await first).status == 200
        assert (await queued.text()).endswith("data: [DONE]\n\n")
        assert (await it.logged(queued))["queue_seconds"] > 0
        await until(lambda: model()["held_slots"] == 0)


async def test_caps_features_and_the_fallback_model(gateway, daemon):
    messages = [{"role": "system", "content": "x"}, *chat("x " * 200, "a", "b", "c", "d")]
    wish = {"messages": messages, "max_tokens": 500, "tools": [{}], "tool_choice": "auto", "n": 2}
    async with gateway(*with_fallback(daemon, "large")) as it:
        calm = await it.sent(key="guest", session="s", **wish)
        assert wish.items() <= calm.items()
        assert (calm["model"], calm["engine"]) == ("large", "0")
        holder = await it.overload(daemon)
        busy = await it.sent(key="guest", session="s", **wish)
        assert (busy["model"], busy["engine"], busy["max_completion_tokens"]) == ("small", "1", 16)
        assert busy["messages"] == [messages[0], *messages[3:]]
        # A shortened conversation replaces no history, but still finds its tenant's KV.
        assert owner_of(busy).session != "s" and busy["cache_salt"] == calm["cache_salt"]
        assert not {"tools", "tool_choice", "n"} & busy.keys()
        several = await it.sent(key="guest", session="s", best_of=4)
        assert (owner_of(several).session, several["max_completion_tokens"]) == ("s", 4)
        assert (await it.post("x " * 200, key="guest")).status == 400

        # A long conversation is not cut anew at each turn, which would leave it no prefix to hit.
        texts = [f"{number} " + "word " * 4 for number in range(61)]
        firsts = []
        for end in range(41, 61, 2):
            cut = await it.sent(key="guest", messages=chat(*texts[:end]))
            assert 40 <= words(cut) <= 100
            firsts.append(cut["messages"][0]["content"])
        assert len(set(firsts)) <= 5
        it.engines[0].go.set()
        assert (await holder).status == 200


async def test_a_ticket_reserves_what_the_engine_counts_and_replies_have_taken(gateway, backend):
    async def reserved(**request):
        return (await it.logged(await it.post(**request)))["reserved_tokens"]

    long = "antidisestablishmentarianism " * 100
    async with gateway(backend) as it:
        assert await reserved(messages=chat(long), max_tokens=4000) == 105 + 4000
        it.engines[0].counted.clear()
        assert await reserved(messages=chat(long, "a b", "c"), max_tokens=4000) == 118 + 2
        assert [body["prompt"] for body in it.engines[0].counted] == ["a b\nc"]
        assert await reserved(messages=chat(long), key="guest") == 105 + 512
        assert await reserved(path="/v1/completions", prompt=[[5, 6], [7]], n=2) == 3 + 4 * 16

        while "max_model_len" not in (await it.call("GET", "/v1/models"))[1]["data"][0]:
            pass
        it.engines[0].counted.clear()
        assert await reserved(messages=chat("x" * 200_000)) == 8192
        assert it.engines[0].counted == []
        assert await reserved(max_tokens=10**6) == 8192


async def test_the_node_that_locate_ranks_first_serves_unless_it_is_down_or_has_a_queue(
    gateway, daemon, backend, monkeypatch
):
    nodes = [f"unix://{daemon.folder}/none", daemon.address, f"unix://{daemon.folder}/./sock"]
    ranking = []

    async def locate(self, session_id, tenant, timeout):
        assert tenant == "acme"
        return [kvtier.Location(address, 0.0, 0) for address in ranking]

    monkeypatch.setattr(kvtier.AsyncClient, "locate", locate)
    backends = [backend | {"daemon": address} for address in nodes]
    async with gateway(*backends) as it:
        for order, engine in [((1, 2), "1"), ((2, 1), "2"), ((0, 2, 1), "2")]:
            ranking[:] = [nodes[at] for at in order]
            assert (await it.sent())["engine"] == engine
    async with gateway(backends[0] | {"slots": 1}) as it:
        assert (await it.post()).status == 200

    # An engine whose daemon is down takes what would only lengthen a queue.
    async with gateway(backends[0], backends[1] | {"slots": 1}) as it:
        holder = it.post("hold")
        assert (await it.holder()).name == "1"
        waiter = await it.post(stream=True)
        assert (await it.sent())["engine"] == "0"
        it.engines[1].go.set()
        assert (await holder).ok and "[DONE]" in await waiter.text()


@pytest.mark.parametrize("named", [None, "usual", "elsewhere"])
def test_without_a_fleet_only_a_long_wait_moves_a_session_from_its_kv(named):
    nodes = [
        SimpleNamespace(daemon=SimpleNamespace(name=name, address=name), wait_seconds=0.0)
        for name in "ab"
    ]
    router = Router(SimpleNamespace(nodes={"m": nodes}), 30)
    wish = Wish("m", SimpleNamespace(id="chat"), 1, 1, False, [])
    usual, other = router._ranked(wish)
    if named:
        address = usual.daemon.address if named == "usual" else named
        wish = wish._replace(locations=[kvtier.Location(address, 0.01, 900)])
    for seconds, first in ((0.5, usual), (8, other)):
        usual.wait_seconds = seconds
        assert router._ranked(wish)[0] is first


async def test_a_nodes_engines_share_its_requests(gateway, backend):
    async with gateway(backend, backend) as it:
        assert len({(await it.sent(session="s"))["engine"] for _ in range(4)}) == 1
        held = [it.post("hold", session="s") for _ in range(8)]
        await until(lambda: sum(engine.seen.qsize() for engine in it.engines) == 12)
        for engine in it.engines:
            engine.go.set()
        names = [(await (await one).json())["engine"] for one in held]
        assert 3 <= names.count("0") <= 5


async def test_the_gate_knows_a_session_of_its_tenant(gateway, daemon, backend):
    for_tenant(daemon.cache(SPEC), "guest").save("stored", [1, 2, 3])
    async with gateway(backend) as it:
        with closed_gate(daemon):
            assert (await it.post(key="guest", session="stored")).status == 200
            assert (await it.post(key="guest", session="other")).status == 429
            assert (await it.post(key="acme", session="stored")).status == 429


async def test_two_who_open_with_the_same_words_are_two_conversations(gateway, daemon, backend):
    async def say(*texts, key="guest"):
        answer = await it.post(key=key, messages=chat(*texts))
        if not answer.ok:
            return answer.status
        assert owner_of(await answer.json()).session is None
        return (await it.logged(answer))["session_id"]

    async with gateway(backend) as it:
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


COUNTING = ["/tokenize", "/detokenize", "/v1/messages/count_tokens"]


async def test_counting_obeys_the_plan_but_takes_no_slot(gateway, daemon, backend, new_tenant):
    single, snail = new_tenant("one"), new_tenant("slow")
    async with gateway(backend | {"slots": 1}) as it:
        holder = it.post("hold", key=single)
        engine = await it.holder()
        for path in COUNTING:
            assert (await it.post(key=single, path=path)).status == 429
            with closed_gate(daemon):
                assert (await it.post(key="guest", path=path)).status == 200
        assert [(await it.post(key=snail, path=COUNTING[0])).status for _ in "12"] == [200, 429]
        engine.go.set()
        assert (await holder).ok
        for path in COUNTING:
            await until(lambda: not daemon.tickets_of(single))
            assert (await it.post(key=single, path=path)).status == 200


async def test_a_tenant_past_its_plan_is_refused_once_and_costs_no_engine_anything(
    gateway, daemon, backend, new_tenant, monkeypatch
):
    single, snail = new_tenant("one"), new_tenant("slow")

    def refused(reason):
        return daemon.capacity()["refused"][reason]

    monkeypatch.setattr(routing, "_REFUSED_SECONDS", 600)
    async with gateway(backend, backend | {"daemon": f"unix://{daemon.folder}/./sock"}) as it:
        it.post("hold", key=single)
        await it.holder()
        assert (await it.post(key=snail)).status == 200
        for key, reason in [(single, "concurrency"), (snail, "rate")]:
            before = refused(reason)
            assert (await it.post(key=key)).status == 429
            assert refused(reason) == before + 1
        counted = [len(engine.counted) for engine in it.engines]
        again = await it.post("something new", key=snail)
        assert again.status == 429 and int(again.headers["Retry-After"]) > 600
        assert [len(engine.counted) for engine in it.engines] == counted


async def test_an_engine_without_its_daemon_is_no_way_around_a_plan(
    gateway, daemon, backend, new_tenant
):
    single = new_tenant("one")
    orphan = backend | {"daemon": f"unix://{daemon.folder}/none"}
    async with gateway(backend | {"slots": 1}, orphan) as it:
        it.post("hold", key=single)
        await it.holder()
        waiter = await it.post(stream=True)
        assert (await it.post(key=single)).status == 429
        assert (await it.sent(key="guest"))["engine"] == "1"
        waiter.close()
