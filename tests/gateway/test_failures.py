"""An engine or a daemon that dies costs no conversation."""

import json

import pytest

from tests.gateway.rig import closed_gate, until
from tests.server.admission.conftest import CapacityDaemon

DEATHS = pytest.mark.parametrize("how", ["crash", "fail", "hang"])


def events(text):
    lines = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def other(it, engine):
    found = next(one for one in it.engines if one is not engine)
    found.go.set()
    return found


@pytest.mark.parametrize("how", ["crash", "fail"])
async def test_a_request_moves_to_another_engine_even_past_a_closed_gate(
    gateway, daemon, backend, how
):
    async with gateway(backend, backend) as it:
        request = it.post("hold")
        first = await it.holder()
        second = other(it, first)
        with closed_gate(daemon):
            first.die(how)
            answer = await request
        assert (await answer.json())["engine"] == second.name
        assert (await it.logged(answer))["failovers"] == 1
        assert (await it.call("GET", "/health"))[1]["status"] == "degraded"
        second.die(how)
        assert (await it.post()).status == (await it.call("GET", "/health"))[0] == 503
        first.state = "up"
        while (await it.call("GET", "/health"))[0] != 200:
            pass
        assert (await it.sent())["engine"] == first.name


@DEATHS
async def test_a_stream_of_text_goes_on_where_it_broke(gateway, backend, how):
    async with gateway(backend, backend) as it:
        options = {"stream_options": {"include_usage": True}, "max_tokens": 9}
        answer = await it.post("hold", stream=True, **options)
        head = await answer.content.readuntil(b"one ")
        first = await it.holder()
        second = other(it, first)
        second.deltas = [{"content": "2 "}, {"content": "3"}]
        first.die(how)
        if how == "hang":
            # Its alone, or a loaded machine might have the other taken for hung too.
            it.inside._backends.engines[int(first.name)]._timeout_seconds = 0.2
        *chunks, usage, done = events((head + await answer.content.read()).decode())
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        assert "".join(delta.get("content", "") for delta in deltas) == "one 2 3"
        assert sum("role" in delta for delta in deltas) == 1
        assert ({chunk["id"] for chunk in chunks}, done) == ({first.name}, "[DONE]")
        assert usage["usage"]["completion_tokens"] == 3
        resumed = await second.seen.get()
        assert resumed["messages"][-1] == {"role": "assistant", "content": "one "}
        assert (resumed["continue_final_message"], resumed["max_completion_tokens"]) == (True, 8)


@pytest.mark.parametrize(
    ("delta", "options"),
    [({"tool_calls": [{"id": "one "}]}, {}), ({"content": "one "}, {"response_format": {"a": 1}})],
)
async def test_any_other_stream_ends_in_an_error_and_never_in_a_wrong_reply(
    gateway, backend, delta, options
):
    async with gateway(backend, backend) as it:
        for engine in it.engines:
            engine.deltas[0] = delta
        answer = await it.post("hold", stream=True, **options)
        head = await answer.content.readuntil(b"one ")
        (await it.holder()).die()
        assert (
            events((head + await answer.content.read()).decode())[-1]["error"]["code"]
            == "engine_lost"
        )
        assert (await it.logged(answer))["status"] == 502
        assert (await it.post()).status == 200


async def test_a_request_that_kills_engines_does_not_reach_all(gateway, backend):
    async with gateway(*[backend] * 4) as it:
        request = it.post("hold")
        for _ in range(3):
            (await it.holder()).die()
        assert (await request).status == 502
        assert (await it.post()).status == 200


@pytest.mark.parametrize("victim", ["engine", "daemon"])
async def test_waiters_leave_a_node_that_fails(gateway, daemon, backend, victim, request):
    if victim == "daemon":
        daemon = CapacityDaemon(disk_size=0)
        request.addfinalizer(daemon.close)
        daemon.start()
    nowhere = {"daemon": f"unix://{daemon.folder}/none"}
    node = backend | {"daemon": daemon.address, "slots": 1}
    async with gateway(node, backend | nowhere) as it:
        holder = it.post("hold")
        first = await it.holder()
        other(it, first)
        waiter = await it.post(stream=True)
        first.die() if victim == "engine" else daemon.kill()
        assert events(await waiter.text())[-1] == "[DONE]"
        first.go.set()
        assert (await holder).status == 200
        await until(lambda: victim == "daemon" or not daemon.model(backend["model"])["held_slots"])
