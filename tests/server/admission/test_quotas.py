"""Tenants' shares of the tiers, and reloading, through a real daemon."""

import contextlib
import os
import signal

import pytest

import kvtier
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import to_json
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.security.credentials import find_credentials
from kvtier.wire.v1 import capacity_pb2 as pb
from tests.server.admission.conftest import CapacityDaemon
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for

MIB = 2**20
# A session of this many tokens takes 256 KiB.
LENGTH = 4 * CHUNK
ROLES = {"default": "admin", "ann": "trusted", "bob": "trusted", "eve": "worker"}


def token(tenant):
    return f"{tenant}-0123456789abcdef"


class TenantDaemon(CapacityDaemon):
    def __init__(self, config, **settings):
        super().__init__(write_delay=0, **settings)
        self.config, self.tokens = self.folder / "kvtier.toml", self.folder / "tokens"
        self.config.write_text(config)
        self.tokens.write_text("".join(f"{n} {role} {token(n)}\n" for n, role in ROLES.items()))
        self.tokens.chmod(0o600)
        self.settings |= {"config": self.config, "tokens_file": self.tokens}

    def call(self, request, response, seconds=60):
        credentials = find_credentials(token("default"), None, None, None)
        with contextlib.closing(Channel(parse_address(self.address), credentials)) as channel:
            return to_json(channel.call(request, response, Deadline.after(seconds)))

    def admin(self, *arguments):
        return super().admin("--token", token("default"), *arguments)

    def of(self, tenant):
        return self.cache(SPEC, token=token(tenant))

    def tenant(self, name):
        return self.call(pb.ListTenantsRequest(tenant=name), pb.ListTenantsResponse)["tenants"][0]

    def used(self, name, tier):
        return self.tenant(name)["used_bytes"].get(tier, 0)

    def reload(self, config):
        self.config.write_text(config)
        return self.call(pb.ReloadRequest(), pb.ReloadResponse)


@pytest.fixture
def start():
    with contextlib.ExitStack() as daemons:
        yield lambda config, **settings: daemons.enter_context(
            contextlib.closing(TenantDaemon(config, **settings))
        ).start()


def fill(cache, seeds, **hints):
    for seed in seeds:
        save(cache, f"s{seed}", tokens_for(seed, LENGTH), **hints)


def tiers_of(cache, seeds):
    """Where the sessions' tokens come from. Every byte is checked."""
    found = [restore(cache, f"s{seed}", tokens_for(seed, LENGTH)).by_tier for seed in seeds]
    return {tier: sum(it.get(tier, 0) for it in found) for one in found for tier in one}


PLANS = """
[plans.pro]
quotas = { host = "2MiB", disk = "6MiB" }
[plans.open]
[tenants]
ann = { plan = "pro" }
eve = { plan = "open" }
"""


@pytest.mark.parametrize("policy", ["learned", "lru"])
def test_a_flood_evicts_its_own_kv_and_not_anothers_share(start, policy):
    daemon = start("", host_memory="4MiB", disk_size="16MiB", policy=policy)
    ann, bob, eve = map(daemon.of, ("ann", "bob", "eve"))
    fill(ann, range(8))
    fill(bob, range(100, 140), priority=1000)
    daemon.flush()

    daemon.reload(PLANS)
    assert sum(tiers_of(ann, range(8)).values()) == 8 * LENGTH
    fill(bob, range(200, 240), priority=1000)
    fill(eve, range(300, 340), priority=1000)
    save(bob, "huge", tokens_for(400, 100 * CHUNK))
    daemon.flush()
    assert daemon.counter("evicted_chunks.disk") > 0
    assert tiers_of(ann, range(8)) == {"host": 8 * LENGTH}
    assert daemon.used("ann", "disk") >= 2 * MIB
    assert sum(tiers_of(eve, range(300, 340)).values()) > 0
    daemon.assert_sound()


def test_a_tenant_stays_within_its_quotas_in_an_empty_daemon(start):
    daemon = start(PLANS, policy="lru")
    ann = daemon.of("ann")
    fill(ann, range(40))
    daemon.flush()
    assert 5 * MIB < daemon.used("ann", "disk") <= 6 * MIB
    wait_until(lambda: daemon.used("ann", "host") == 2 * MIB)
    assert tiers_of(ann, [39, 25, 0]) == {"host": LENGTH, "disk": LENGTH}
    assert ann.history("s0") == tokens_for(0, LENGTH)
    assert daemon.used("ann", "history") > 0 == daemon.used("bob", "history")

    smaller = PLANS.replace('"2MiB"', "0").replace('"6MiB"', '"1MiB", history = "1KiB"')
    daemon.config.write_text(smaller)
    daemon.restart()
    wait_until(lambda: 0 < daemon.used("ann", "disk") <= MIB)
    assert tiers_of(ann, [25]) == {"disk": LENGTH}
    wait_until(lambda: daemon.used("ann", "host") == 0)
    with pytest.raises(kvtier.Overloaded, match="plan's quota"):
        ann.save("s0", tokens_for(0, LENGTH + 1))
    daemon.of("bob").save("s0", tokens_for(0, LENGTH))
    for seed in range(40):
        ann.delete(f"s{seed}")
    assert ann.save("again", [1, 2, 3]) == 1
    daemon.assert_sound()


def test_a_tenant_with_no_share_can_still_restore(start):
    config = PLANS.replace('"2MiB"', '"1MiB"')
    daemon = start(config, host_memory="1MiB", policy="lru")
    ann, bob = daemon.of("ann"), daemon.of("bob")
    fill(bob, [9])
    daemon.flush()
    fill(ann, range(4))
    assert daemon.used("ann", "host") == MIB
    assert tiers_of(bob, [9]) == {"disk": LENGTH}
    assert daemon.used("ann", "host") >= MIB - 64 * 2**10


def test_a_reload_changes_plans_and_tokens_or_else_nothing(start):
    limited = '[plans.one]\nconcurrency = 1\nclass = "free"\n[tenants.eve]\nplan = "one"\n'
    daemon = start(limited)
    eve = daemon.of("eve")
    with eve.admit("a", 1) as ticket:
        assert ticket.priority_class == "free"
        with pytest.raises(kvtier.Overloaded, match="limit of 1"):
            daemon.of("ann").admit("b", 1, tenant="eve")
        with pytest.raises(kvtier.PermissionDenied, match="another tenant"):
            eve.admit("b", 1, tenant="ann")
        with pytest.raises(kvtier.PermissionDenied, match="report capacity"):
            eve.report(slots=1000)

        daemon.tokens.write_text(f"default admin {token('default')}\neve wroker {token('new')}\n")
        for config, advice in (
            (limited.replace("concurrency", "concurency"), "did you mean concurrency?"),
            (limited.replace("= 1", "= 2"), "line 2: the second field must be the role"),
        ):
            daemon.config.write_text(config)
            done = daemon.admin("reload")
            assert done.returncode == 1
            assert advice in done.stderr
            with pytest.raises(kvtier.Overloaded):
                eve.admit("b", 1)

        daemon.tokens.write_text(f"default admin {token('default')}\neve worker {token('new')}\n")
        daemon.config.write_text('kv_ttl = "1h"\n' + limited.replace("= 1", "= 2"))
        os.kill(daemon.process.pid, signal.SIGHUP)
        wait_until(lambda: "it takes a restart to change kv_ttl" in daemon.log)
        daemon.of("new").admit("b", 1).release()
        with pytest.raises(kvtier.PermissionDenied):
            eve.admit("b", 1)
    daemon.reload(limited + "expires = 2020-01-01\n")
    with pytest.raises(kvtier.PermissionDenied, match="expired"):
        daemon.of("new").admit("b", 1)
    assert "2020-01-01 00:00 UTC (expired)" in daemon.admin("tenants").stdout


LADDER = """
ladder_window = "0.2s"
default_plan = "free"
[plans.free]
class = "free"
quotas = { host = "2MiB" }
[plans.paid]
[plans.top]
class = "premium"
[tenants]
ann = { plan = "top" }
bob = { plan = "paid" }
[ladder]
cut_free = { trigger = 0.5 }
shorten_retention = { trigger = 0.5, idle = 0, classes = ["paid"] }
cap_output = { trigger = 0.5, tokens = 7 }
"""


def test_the_ladder_cuts_free_quotas_and_shortens_retention(start):
    daemon = start(LADDER)
    ann, bob, eve = map(daemon.of, ("ann", "bob", "eve"))
    for cache in (ann, bob, eve):
        fill(cache, range(8))
    assert [daemon.used(name, "host") for name in ("ann", "bob", "eve")] == [2 * MIB] * 3
    ann.report(slots=3)
    with ann.admit("s0", 1), ann.admit("s1", 1):
        wait_until(lambda: (daemon.used("bob", "host"), daemon.used("eve", "host")) == (0, MIB))
        with bob.admit("s0", 10, output_tokens=100) as ticket:
            assert (ticket.step, ticket.max_output_tokens, ticket.tokens) == (4, 7, 17)
    wait_until(lambda: daemon.capacity()["step"] == 0)
    assert tiers_of(ann, range(8)) == {"host": 8 * LENGTH}
    assert sum(tiers_of(bob, range(8)).values()) == 8 * LENGTH
    assert "ladder step cut_free is on" in daemon.log
