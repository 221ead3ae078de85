"""What is deleted is gone, with all that the gateway has had an engine store of it."""

import asyncio
import time

import pytest

import kvtier
from kvtier.client.connectors.tenants import for_tenant
from kvtier.core.salts import response_list_id, shortened_id
from kvtier.wire.v1 import admin_pb2 as pb
from tests.gateway.rig import chat, owner_of, until, with_fallback
from tests.server.admission.conftest import CapacityDaemon
from tests.support.kv import SPEC, save, tokens_for

RESPONSES = "/v1/responses"


class Stored:
    """What an engine's connector stores for the body that it was sent."""

    def __init__(self, daemon, sent):
        self.id, tenant, _ = owner_of(sent)
        self.cache = for_tenant(daemon.cache(SPEC), tenant)
        self._tokens = tokens_for(list(repr(sent).encode()), 600)
        save(self.cache, self.id, self._tokens, replace=True)
        assert self.has_kv

    @property
    def has_kv(self):
        return self.cache.lookup(self._tokens) > 0

    @property
    def is_gone(self):
        try:
            self.cache.session(self.id)
        except kvtier.SessionNotFound:
            return not self.has_kv
        return False


@pytest.mark.parametrize(
    "whose", [{}, {"user": "ann"}, {"session": "kept"}, {"cache_salt": "own"}], ids=str
)
@pytest.mark.parametrize("settings", [{}, {"keys": None}], ids=["keys", "open"])
async def test_a_response_takes_its_session_along(gateway, daemon, backend, whose, settings):
    async with gateway(backend, **settings) as it:
        first, other = [await it.sent(path=RESPONSES, input=text, **whose) for text in "ab"]
        after = {"previous_response_id": first["id"], "store": False}
        follower = await it.sent(path=RESPONSES, input="c", **after, **whose)
        assert owner_of(follower) == owner_of(first)
        stored = Stored(daemon, first)
        bystander = None if "session" in whose else Stored(daemon, other)
        assert (await it.call("DELETE", f"{RESPONSES}/{first['id']}"))[0] == 200
        assert stored.is_gone and (bystander is None or bystander.has_kv)
        assert (await it.call("GET", f"{RESPONSES}/{other['id']}"))[0] == 200


def stored_ids(daemon, prefix):
    request = pb.ListSessionsRequest(tenant="acme", prefix=prefix)
    return {one["id"] for one in daemon.call(request, pb.ListSessionsResponse)["sessions"]}


@pytest.mark.parametrize("by", ["id", "user", "prefix"])
async def test_a_session_takes_its_responses_along(gateway, daemon, backend, by):
    name, cache = f"by-{by}", for_tenant(daemon.cache(SPEC), "acme")
    async with gateway(backend) as it, gateway(backend) as other:
        posts = [one.sent(path=RESPONSES, input="a", session=name) for one in (it, other) * 3]
        own = await asyncio.gather(*posts)
        own.append(await it.sent(path=RESPONSES, input="b", previous_response_id=own[0]["id"]))
        bystander = await it.sent(path=RESPONSES, input="a", session=f"not-{name}")
        # Only a later turn has named the user.
        cache.save(name, [1], metadata=b'{"user": "bea"}')
        if by == "id":
            assert cache.delete(name)
        else:
            wanted = pb.DeleteSessionsRequest(
                tenant="acme", **{by: "bea" if by == "user" else name}
            )
            daemon.call(wanted, pb.DeleteSessionsResponse)
        assert not stored_ids(daemon, name)
        for one in (*own, bystander):
            status = (await it.call("GET", f"{RESPONSES}/{one['id']}"))[0]
            assert status == (200 if one is bystander else 404)


async def test_a_session_that_is_deleted_during_a_response_keeps_none(gateway, daemon, backend):
    async with gateway(backend) as it:
        post = it.post(path=RESPONSES, input="hold", session="during")
        await until(lambda: stored_ids(daemon, "during") == {response_list_id("during")})
        assert for_tenant(daemon.cache(SPEC), "acme").delete("during")
        it.engines[0].go.set()
        response = await (await post).json()
        assert response["store"] is False and not stored_ids(daemon, "during")
        assert (await it.call("GET", f"{RESPONSES}/{response['id']}"))[0] == 404


async def test_a_list_lies_with_its_responses_and_ends_with_the_last(
    gateway, daemon, backend, request
):
    second = CapacityDaemon(disk_size=0)
    request.addfinalizer(second.close)
    daemons = daemon, second.start()
    async with gateway(backend, backend | {"daemon": second.address}) as it:
        ids = [(await it.sent(path=RESPONSES, input="a", session="apart"))["id"] for _ in range(8)]
        [home] = [one for one in daemons if stored_ids(one, "apart")]
        for one in ids:
            assert stored_ids(home, "apart") and stored_ids(home, f"responses/{one}")
            assert (await it.call("DELETE", f"{RESPONSES}/{one}"))[0] == 200
        assert not stored_ids(home, "apart")


async def test_a_response_that_is_deleted_while_another_gateway_makes_it(gateway, daemon, backend):
    async with gateway(backend) as it, gateway(backend) as other:
        queued = await it.sent(path=RESPONSES, input="hold", background=True)
        sent = await it.engines[0].seen.get()
        assert (await other.call("DELETE", f"{RESPONSES}/{queued['id']}"))[0] == 200
        # As if it had waited for its ticket until after the delete.
        stored = Stored(daemon, sent)
        it.engines[0].go.set()
        await until(lambda: stored.is_gone)


async def test_a_delete_waits_for_a_daemon_that_may_hold_a_part(gateway, daemon, backend):
    async with gateway(backend, backend | {"daemon": f"unix://{daemon.folder}/none"}) as it:
        path = f"{RESPONSES}/{(await it.sent(path=RESPONSES, input='one'))['id']}"
        assert [(await it.call(method, path))[0] for method in ("DELETE", "GET")] == [503, 200]


@pytest.mark.parametrize(("model", "settings"), [("keys", {}), ("open", {"keys": None})])
async def test_a_session_takes_its_shortened_copy_along(gateway, daemon, model, settings):
    messages = chat("x " * 200, "a", "b")
    async with gateway(*with_fallback(daemon, model), **settings) as it:
        whose = [
            {"session": "s"},
            {"session": "t", "user": "ann", "cache_salt": "own"},
            {"session": "u" * 1024, "cache_salt": "own"},
            {"session": f"salt-{'0' * 32}/v"},
        ]
        wholes = [Stored(daemon, await it.sent(key="guest", **one)) for one in whose]
        await it.overload(daemon)
        for one, whole in zip(whose, wholes, strict=True):
            sent = await it.sent(key="guest", messages=messages, **one)
            assert sent["messages"] == messages[2:]
            copy = Stored(daemon, sent)
            assert copy.id != whole.id
            assert whole.cache.drop(whole.id) and not copy.has_kv
            copy = Stored(daemon, sent)
            assert whole.cache.delete(whole.id) and copy.is_gone and whole.is_gone


def test_a_first_shortened_turn_that_is_under_way_brings_nothing_back(daemon):
    cache, began_at = daemon.cache(SPEC), time.time()
    cache.delete("racing")
    with pytest.raises(kvtier.SessionNotFound):
        cache.save(shortened_id("racing"), [1], began_at=began_at)


def test_a_copy_goes_even_after_its_step_has_left_the_ladder(request):
    daemon = CapacityDaemon(disk_size=0)
    request.addfinalizer(daemon.close)
    cache = daemon.start().cache(SPEC)
    cache.save(shortened_id("s"), [1])
    assert [cache.delete("s") for _ in "12"] == [True, False]
