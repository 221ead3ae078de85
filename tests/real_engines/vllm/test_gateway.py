"""The gateway in front of two real engines, through OpenAI's own client."""

import json
import urllib.request

import openai
import pytest
from kvtier_bench.service.chats import travel_notes
from kvtier_bench.service.rig import ServiceOptions, open_service

from kvtier.wire.v1 import admin_pb2 as pb
from kvtier.wire.v1 import capacity_pb2
from tests.real_engines.vllm.server import ENV, _http
from tests.support.daemon import wait_until

pytestmark = pytest.mark.timeout(1800)

TENANTS = ("acme", "guest", "gone", "small")
PLANS = {
    "plans": json.dumps({"tight": {"quotas": {"host": "1MiB"}}}),
    "tenants": json.dumps({"small": {"plan": "tight"}}),
}
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    options = ServiceOptions(
        vllm=ENV,
        engine_flags=["--enable-scale-out"],
        daemon_settings=PLANS,
        tenants=TENANTS,
        has_prometheus=False,
    )
    with open_service(options, tmp_path_factory.mktemp("service")) as service:
        yield service


def client(service, tenant="acme"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{service.url}/v1", api_key=service.keys[tenant], max_retries=0, http_client=http
    )


def post(service, path, tenant="acme", **body):
    """Gives the answer, and its line in the log."""
    headers = {"Content-Type": "application/json", "X-Api-Key": service.keys[tenant]}
    request = urllib.request.Request(service.url + path, json.dumps(body).encode(), headers)
    with _http.open(request, timeout=600) as answer:
        text, request_id = answer.read().decode(), answer.headers["X-Request-Id"]
    return text, wait_until(
        lambda: [it for it in service.requests() if it["request_id"] == request_id]
    )[0]


def sessions(service, tenant, **filters):
    request = pb.ListSessionsRequest(tenant=tenant, **filters)
    pages = [node.daemon.call(request, pb.ListSessionsResponse) for node in service.nodes]
    return {session.id for page in pages for session in page.sessions}


def forget(service):
    for node in service.nodes:
        node.forget()


def said(text):
    return [{"role": "user", "content": text}]


ROUTES = {
    "/v1/chat/completions": lambda text: {"messages": said(text), "max_tokens": 3},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 3},
    "/v1/responses": lambda text: {
        "input": text,
        "instructions": "Be brief.",
        "max_output_tokens": 3,
    },
    "/v1/messages": lambda text: {"messages": said(text), "system": "Be brief.", "max_tokens": 3},
    "/inference/v1/generate": lambda text: {
        "token_ids": list(text.encode()[:300]),
        "sampling_params": {"max_tokens": 3},
    },
    "/v1/chat/completions/batch": lambda text: {"messages": [said(text)], "max_tokens": 3},
}


@pytest.mark.parametrize("path", ROUTES)
def test_each_route_is_counted_stored_under_its_tenant_and_kept_from_others(service, path):
    body = ROUTES[path](travel_notes(path, 16)) | {"model": service.model, "session_id": path}
    _, first = post(service, path, **body)
    usage = first["usage"]
    assert 0 <= first["reserved_tokens"] - usage["prompt_tokens"] - usage["completion_tokens"] < 32
    wait_until(lambda: path in sessions(service, "acme"), 60)
    assert post(service, path, "guest", **body)[1]["usage"]["cached_tokens"] == 0
    assert sessions(service, "default") == set()
    if not path.endswith("batch"):
        forget(service)
        text, again = post(service, path, **body, stream=True)
        assert again["usage"]["prompt_tokens"] == usage["prompt_tokens"], text
        assert again["usage"]["cached_tokens"] > usage["prompt_tokens"] - 64


def test_scores_leave_nothing_in_kvtier(service):
    def saved_bytes():
        forget(service)
        return sum(node.daemon.counters()["saved_bytes"] for node in service.nodes)

    before, body = saved_bytes(), {"items": ["a", "b"], "label_token_ids": [5, 6]}
    text, _ = post(service, "/generative_scoring", query=travel_notes("scores", 16), **body)
    assert len(json.loads(text)["data"]) == 2 and saved_bytes() == before


def test_a_tenant_is_deleted_with_its_kv_and_held_to_its_quota(service):
    def cached(tenant, name, **more):
        forget(service)
        body = {"messages": said(travel_notes(name, 16)), "max_tokens": 2, **more}
        return post(service, "/v1/chat/completions", tenant, **body)[1]["usage"]["cached_tokens"]

    named = {"session_id": "a", "user": "ann"}
    assert [bool(cached("gone", "a", **named)) for _ in "12"] == [False, True]
    assert sessions(service, "gone", user="ann") == {"a"}
    for node in service.nodes:
        node.daemon.call(
            pb.ForgetSessionRequest(tenant="gone", session="a", history=True),
            pb.ForgetSessionResponse,
        )
    assert cached("gone", "a", **named) == 0

    for number in range(8):
        cached("small", str(number))
    forget(service)

    def held_bytes(node):
        found = node.daemon.call(
            capacity_pb2.ListTenantsRequest(tenant="small"), capacity_pb2.ListTenantsResponse
        )
        return found.tenants[0].used_bytes["host"]

    wait_until(lambda: 0 < max(map(held_bytes, service.nodes)) <= 2**20, 60)


def test_conversations_outlive_a_daemon_and_then_its_engine(service):
    """It comes last, since it kills them."""
    acme, model, notes = client(service), service.model, travel_notes("last", 16)
    first = acme.responses.create(model=model, input=notes, max_output_tokens=4, **GREEDY)
    with pytest.raises(openai.NotFoundError):
        client(service, "guest").responses.retrieve(first.id)
    assert acme.responses.retrieve(first.id).output_text == first.output_text

    def go_on(previous):
        with acme.responses.stream(
            model=model,
            input="And?",
            previous_response_id=previous.id,
            max_output_tokens=4,
            **GREEDY,
        ) as stream:
            response = stream.get_final_response()
        assert response.usage.input_tokens > previous.usage.input_tokens
        return response

    def node_of(line):
        return next(node for node in service.nodes if node.engine_url == line["engine"])

    body = {"prompt": notes, "max_tokens": 1500, "session_id": "last", "ignore_eos": True}
    victim = node_of(post(service, "/v1/completions", **body | {"max_tokens": 1})[1])
    stream = acme.completions.create(
        model=model,
        prompt=notes,
        stream=True,
        stream_options={"include_usage": True},
        extra_body=body,
    )
    chunks = [next(stream) for _ in range(3)]
    victim.destroy_daemon()
    chunks += [next(stream) for _ in range(3)]
    victim.engine.kill()
    chunks += stream
    assert (chunks[-1].usage.completion_tokens, len({chunk.id for chunk in chunks})) == (1500, 1)
    wait_until(lambda: service.requests()[-1]["failovers"] == 1)

    second = go_on(go_on(first))
    assert acme.responses.retrieve(second.id).status == second.status
    next(node for node in service.nodes if node is not victim).destroy_daemon()
    assert acme.chat.completions.create(model=model, messages=said(notes), max_tokens=2).usage
