"""Bad input, the settings, and what an operator sees."""

import hashlib
import io
import json
import re
from datetime import datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from kvtier.cli.serve import app
from kvtier.core.owners import SECRET_VARIABLE
from kvtier.gateway.apis import APIS
from kvtier.gateway.bodies import is_light
from kvtier.gateway.config import ConfigFile
from tests.gateway.rig import CHAT
from tests.manual.pages import ROOT

BACKEND = '[[backends]]\nmodel = "m"\nurl = "http://127.0.0.1:1"\n'


async def test_bad_requests_and_limits_get_their_statuses(gateway, backend, new_tenant):
    snail = new_tenant("slow")
    async with gateway(backend) as it:
        for status, request in [
            (401, {"key": "wrong"}),
            (401, {"key": ""}),
            (404, {"model": "missing"}),
            (404, {"path": "/reset_prefix_cache"}),
            (400, {"messages": []}),
            (400, {"messages": [3]}),
            (400, {"max_tokens": -1}),
            (400, {"cache_salt": ["a"]}),
            (400, {"session": "s" * 2000}),
            (400, {"user": "\ud800"}),
            (400, {"text": "refuse"}),
            (200, {"key": snail}),
            (429, {"key": snail}),
        ]:
            assert (answer := await it.post(**request)).status == status
        assert 3000 < int(answer.headers["Retry-After"]) <= 3600
        for status, data in [
            (400, b"{"),
            (400, b"[]"),
            (400, b"[" * 10**5),
            (400, b"\xff"),
            (413, bytes(2**25 + 1)),
            (413, b'{"messages": [%s{}]}' % (b"{}," * 2**16)),
            (413, b'{"messages": [{"content": [%s1]}]}' % (b"1," * 2**21)),
        ]:
            answer = await it.client.post(
                CHAT, data=io.BytesIO(data), headers={"X-Api-Key": "acme"}
            )
            assert (answer.status, "error" in await answer.json()) == (status, True)
        headers = {"X-Api-Key": "acme", "Content-Encoding": "gzip"}
        assert (await it.client.post(CHAT, data=b"\x1f\x8b" * 9, headers=headers)).status == 400


def test_a_body_weighs_by_its_json_and_not_by_the_punctuation_of_its_text():
    code = json.dumps([{"a": [1, "\\"]}] * 20_000)
    assert is_light(json.dumps({"content": code}).encode())
    for before in ("", "\\", '"', '\\"', "\u0122"):
        for heavy in ([0] * 2**16, [{}] * 2**13, [""] * 2**18, "x" * 2**22):
            text = json.dumps([before, heavy], ensure_ascii=False)
            assert not is_light(text.encode()) and not is_light(text.encode("utf-16"))


async def test_no_value_of_a_field_is_an_error_of_the_gateway(gateway, backend):
    said = [{"role": "user", "content": "hi"}]
    good = {"messages": said, "input": said, "prompt": "hi", "sampling_params": {}, "store": False}
    odd = [
        None,
        7,
        "x",
        [[{"content": 1, "uuid": {}}]],
        [{"role": [], "type": {}}],
        {"n": [], "mm_hashes": 1},
    ]
    async with gateway(backend) as it:
        for api in APIS:
            for name in {*api.prompt_fields[:3], "sampling_params", "max_tokens", "n"}:
                for value in odd:
                    answer = await it.post(path=api.path, **good | {name: value})
                    assert answer.status in (200, 400, 403), (api.path, name, value)


async def test_the_log_and_the_metrics_count_a_stream_that_asks_for_no_usage(
    gateway, backend, monkeypatch
):
    monkeypatch.setenv("KVTIER_ADDRESS", backend.pop("daemon"))
    hashed = "sha256:" + hashlib.sha256(b"key").hexdigest()
    async with gateway(backend, keys={hashed: "acme"}, monitor_key="watch") as it:
        answer = await it.post("my secret", "key", 'a"b', stream=True, user="ann", max_tokens=9)
        assert "usage" not in await answer.text()
        line = await it.logged(answer)
        assert not re.search("secret|ann", str(line))
        assert datetime.fromisoformat(line["timestamp"]).tzinfo
        assert (line["tenant"], line["session_id"], line["status"]) == ("acme", 'a"b', 200)
        assert line["usage"] == {"prompt_tokens": 7, "completion_tokens": 2, "cached_tokens": 0}
        assert line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"]

        assert (await it.post(key=hashed)).status == 401
        await it.post(key="key", model="made up", path="/made/up")
        for key in ("", "key"):
            assert (await it.client.get("/metrics", headers={"X-Api-Key": key})).status == 401
        text = await (await it.client.get("/metrics", headers={"X-Api-Key": "watch"})).text()
        samples = [one for family in text_string_to_metric_families(text) for one in family.samples]
        tokens = {
            one.labels["kind"]: one.value for one in samples if one.name.endswith("tokens_total")
        }
        assert tokens == {"prompt": 7, "completion": 2, "cached": 0, "reserved": 16}
        assert "made" not in text
        status, models = await it.call("GET", "/v1/models", "key")
        assert (status, [one["id"] for one in models["data"]]) == (200, [backend["model"]])
        assert (await it.call("GET", "/v1/models", ""))[0] == 401


async def test_an_engine_with_another_secret_is_reported(gateway, backend, monkeypatch, caplog):
    monkeypatch.setenv(SECRET_VARIABLE, "t" * 32)
    async with gateway(backend) as it:
        while (await it.call("GET", "/health"))[1]["status"] != "degraded":
            pass
    assert SECRET_VARIABLE in caplog.text


@pytest.mark.parametrize(
    ("text", "secret", "advice"),
    [
        ("", "", "backends: Field required"),
        ("[", "", "can't read"),
        ("prot = 1\n" + BACKEND, "", "prot"),
        ('host = "192.0.2.1"\n' + BACKEND, "", "beyond loopback"),
        ("port =\xa01\n" + BACKEND, "", "no-break"),
        (BACKEND.replace("http://", ""), "", "write it like"),
        (BACKEND * 2, "", "same url"),
        ('keys = {"" = "acme"}\n' + BACKEND, "", "at least 1 character"),
        ('keys = {"hidden" = ""}\n' + BACKEND, "", "tenant must not be empty"),
        ('keys = {"hidden" = "acme"}\n' + BACKEND, "", SECRET_VARIABLE),
        ('keys = {"hidden" = "acme"}\n' + BACKEND, "short", "fewer than 32"),
        ('request_log = "/"\n' + BACKEND, "", "can't write"),
    ],
)
def test_a_mistake_in_the_settings_stops_it_with_advice(tmp_path, text, secret, advice):
    (tmp_path / "file").write_text(text)
    ran = CliRunner().invoke(
        app, ["gateway", str(tmp_path / "file")], env={SECRET_VARIABLE: secret}
    )
    assert ran.exit_code == 1 and advice in ran.output and "hidden" not in ran.output


def test_the_sample_settings_are_valid():
    assert len(ConfigFile(ROOT / "deploy/gateway.toml", {}).config.backends) == 2
