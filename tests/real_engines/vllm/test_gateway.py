"""The example gateway in front of real vLLM."""

import asyncio

import pytest
from aiohttp.test_utils import TestClient, TestServer

from examples.gateway.config import Config
from examples.gateway.server import make_app
from kvtier.wire.v1 import admin_pb2, capacity_pb2
from tests.real_engines.vllm.server import MODEL, Server
from tests.support.daemon import wait_until

pytestmark = pytest.mark.timeout(1800)

NOTES = "".join(f"Note {n}: we counted {n * 7 % 31} today. " for n in range(24))


def test_tenants_share_no_kv_and_no_session(make_daemon):
    daemon = make_daemon(host_memory="512MiB", disk_size=0).start()

    def sessions():
        found = daemon.call(admin_pb2.ListSessionsRequest(), admin_pb2.ListSessionsResponse)
        return sorted(one["id"].partition("/")[2] for one in found["sessions"])

    async def cached(tenant, session=None, **more):
        """Through a new gateway, which remembers nothing."""
        backend = {"model": MODEL, "url": server.address, "daemon": daemon.address}
        config = Config(keys={tenant: tenant}, backends=[backend])
        headers = {"Authorization": f"Bearer {tenant}"} | (
            {"X-Session-Id": session} if session else {}
        )
        body = {"model": MODEL, "messages": [{"role": "user", "content": NOTES}], "max_tokens": 2}
        async with TestClient(TestServer(make_app(config))) as client:
            answer = await client.post("/v1/chat/completions", json=body | more, headers=headers)
            if answer.status == 429:
                return None
            assert answer.ok, await answer.text()
            details = (await answer.json())["usage"]["prompt_tokens_details"]
        return details["cached_tokens"] if details else 0

    with Server(daemon) as server:
        assert asyncio.run(cached("acme", "chat")) == 0
        assert asyncio.run(cached("acme")) >= 256
        wait_until(lambda: sessions() == ["4:acme/chat"], 60)
        theirs = {"cache_salt": "acme", "kv_transfer_params": {"session_id": "4:acme/chat"}}
        assert asyncio.run(cached("guest", "chat", **theirs)) == 0
        wait_until(lambda: sessions() == ["4:acme/chat", "5:guest/chat"], 60)

        # The same from kvtier alone.
        daemon.assert_idle()
        server.forget()
        assert asyncio.run(cached("third")) == 0
        assert asyncio.run(cached("acme", "chat")) >= 256
        assert daemon.counter("hit_tokens.host") >= 256

        # A daemon that has forgotten its tickets knows the session only by the engine's save.
        daemon.assert_idle()
        daemon.restart()
        daemon.call(capacity_pb2.SetGateRequest(gate="closed"), capacity_pb2.CapacityStatus)
        assert asyncio.run(cached("third", "chat")) is None
        assert asyncio.run(cached("acme", "chat")) is not None
