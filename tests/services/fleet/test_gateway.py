"""A gateway's deletes reach the nodes that it can't."""

import asyncio

import pytest

import kvtier
from kvtier.client.connectors.tenants import for_tenant
from kvtier.core.owners import SECRET_VARIABLE, signed_params
from kvtier.core.salts import shortened_id
from kvtier.gateway import backends
from tests.gateway import rig
from tests.gateway.test_deletes import RESPONSES, Stored
from tests.support.daemon import wait_until
from tests.support.kv import SPEC


def test_a_response_is_deleted_from_the_fleet_while_a_daemon_is_down(trio, tmp_path, monkeypatch):
    async def run():
        nodes = [{"model": "m", "daemon": it} for it in (trio[0].unix, f"unix://{tmp_path}/none")]
        async with rig.gateway(tmp_path, *nodes) as it:
            sent = await it.sent(path=RESPONSES, input="one")
            owner = rig.owner_of(sent)
            params = signed_params(
                owner._replace(session=shortened_id(owner.session)), None, rig.SECRET.encode()
            )
            copies = [Stored(trio[1], sent), Stored(trio[2], {"kv_transfer_params": params})]
            for node in trio[1:]:
                node.flush()
            assert (await it.call("DELETE", f"{RESPONSES}/{sent['id']}"))[0] == 200
            kept = await it.sent(path=RESPONSES, input="two", session="elsewhere")
            assert for_tenant(trio[1].cache(SPEC), "acme").delete("elsewhere")
            with pytest.raises(kvtier.SessionNotFound):
                for_tenant(trio[0].cache(SPEC), "acme").session(f"responses/{kept['id']}")
            return copies

    monkeypatch.setenv(SECRET_VARIABLE, rig.SECRET)
    monkeypatch.setattr(backends, "_CALL_SECONDS", 120)
    copies = asyncio.run(run())
    wait_until(lambda: all(one.is_gone for one in copies), 60)
