"""Without plans, tenants that compete get equal shares, and one alone gets everything."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvtier.cache.tenants import activity, quotas
from kvtier.cache.tenants.activity import TenantActivity
from kvtier.cache.tenants.lease_shares import LeaseShares
from kvtier.core.chunks import ChunkInfo
from kvtier.core.namespace import Namespace
from kvtier.server.config.settings import Settings
from kvtier.transfer import Piece
from kvtier.transfer.leases import Connection
from tests.server.admission.test_quotas import LENGTH, MIB, TenantDaemon, fill, token
from tests.support.core import in_core
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for
from tests.support.raw import RawWorker, size_of


@contextlib.contextmanager
def started(**settings):
    with contextlib.closing(TenantDaemon("", **settings)) as daemon:
        yield daemon.start()


def served(cache, seeds, tier):
    found = (restore(cache, f"s{seed}", tokens_for(seed, LENGTH)).by_tier for seed in seeds)
    return sum(by_tier == {tier: LENGTH} for by_tier in found)


@pytest.mark.parametrize("policy", ["learned", "lru"])
def test_a_flood_gets_what_others_leave_of_the_host_tier(policy):
    with started(host_memory="4MiB", disk_size="0", policy=policy) as daemon:
        ann, eve = daemon.of("ann"), daemon.of("eve")
        fill(ann, range(16))
        assert served(ann, range(16), "host") == 16
        fill(eve, range(100, 140), priority=100)
        assert daemon.used("ann", "host") == daemon.used("eve", "host") == 2 * MIB

        bob = daemon.of("bob")
        fill(bob, range(200, 204))
        fill(eve, range(140, 160), priority=100)
        assert served(bob, range(200, 204), "host") == 4
        assert daemon.used("ann", "host") >= 4 * MIB // 3 - 64 * 2**10
        daemon.assert_sound()


@pytest.mark.parametrize("policy", ["learned", "lru"])
def test_a_tenant_gets_and_keeps_its_share_of_a_disk_that_another_has_filled(policy):
    with started(host_memory="16MiB", disk_size="6MiB", policy=policy) as daemon:
        ann, eve = daemon.of("ann"), daemon.of("eve")
        fill(eve, range(100, 130), priority=100)
        daemon.flush()
        fill(ann, range(6))
        daemon.flush()
        fill(daemon.restart().of("eve"), range(130, 160), priority=100)
        daemon.flush()
        assert served(daemon.of("ann"), range(6), "disk") == 6
        assert daemon.used("eve", "disk") > 3 * MIB
        daemon.assert_sound()


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
def test_leases_over_many_connections_leave_other_tenants_room(is_first):
    with started(host_memory="4MiB", disk_size="0") as daemon, contextlib.ExitStack() as workers:
        ann, long = daemon.of("ann"), tokens_for(9, 16 * CHUNK)
        held_mib = 3 if is_first else 2
        if not is_first:
            fill(ann, range(7))
        threads = workers.enter_context(ThreadPoolExecutor(8))
        for number in range(8):
            worker = workers.enter_context(RawWorker(daemon.address, SPEC, token("eve")))
            # Those beyond the share wait in line, and are still there when the other tenant comes.
            asked = threads.submit(worker.begin_save, f"s{number}", long)
            if number < held_mib:
                assert size_of(asked.result()[1]) == MIB
        wait_until(lambda: daemon.counter("saves") == 8 + 7 * (not is_first))
        if not is_first:
            assert served(ann, range(7), "host") == 7
        assert save(ann, "s50", tokens_for(50, LENGTH)).stored == LENGTH
        assert served(ann, [50], "host") == 1


def test_a_tenants_workers_take_turns_within_its_share():
    with started(host_memory="2MiB") as daemon, ThreadPoolExecutor(6) as threads:
        fill(daemon.of("ann"), [0])

        def converse(seed):
            cache, tokens = daemon.of("eve"), tokens_for(seed, 24 * CHUNK)
            assert save(cache, f"s{seed}", tokens).stored == len(tokens)
            return restore(cache, f"s{seed}", tokens).ready

        assert list(threads.map(converse, range(1, 7))) == [24 * CHUNK] * 6
        assert served(daemon.of("ann"), [0], "host") == 1
        daemon.assert_sound()


def test_leases_in_a_gpu_pool_are_bounded_for_each_tenant():
    seen, size_bytes = TenantActivity(), 64 * 2**10
    shares = LeaseShares(16 * size_bytes, seen)
    pool = SimpleNamespace(tier=SimpleNamespace(capacity_bytes=MIB), lease_shares=shares)
    piece = Piece([SimpleNamespace(info=SimpleNamespace(size_bytes=size_bytes))], 0, 256)

    def claim_all(tenant):
        seen.note(tenant)
        connections = [Connection(0) for _ in range(16)]
        return list(filter(None, (it.claim_gpu(piece, tenant, pool) for it in connections)))

    grants = claim_all("eve")
    assert (len(grants), len(claim_all("ann"))) == (12, 3)
    for grant in grants * 2:
        grant.release()
    assert len(claim_all("eve")) == 8


def test_a_tenant_that_stays_away_loses_its_share_until_it_returns(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (activity, quotas):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    settings = Settings(data_dir=tmp_path, host_memory="1MiB", disk_size="0", policy="lru")

    async def run(core):
        cache, numbers = core.cache, itertools.count()

        async def flood(tenant, seconds_later):
            clock.now += seconds_later
            cache.quotas.review()
            await core.namespaces.register(namespace := Namespace(tenant, SPEC, 0))
            cache.bind(namespace)
            for number in itertools.islice(numbers, 40):
                info = ChunkInfo(b"%032d" % number, namespace.key, namespace.key, 0, CHUNK, 2**16)
                chunk = cache.placement.index.insert(info, number)
                with cache.host.take(chunk) as pages:
                    cache.commit([chunk], pages, None)
            return cache.placement.namespace_bytes[cache.host.state][namespace.key]

        assert await flood("ann", 0) == MIB and not cache.placement.shares
        assert await flood("eve", 60) == MIB // 2
        assert await flood("eve", 3600) == MIB
        assert await flood("ann", 1) == MIB // 2
        assert await flood("ann", 86401) == MIB
        assert await flood("ann", 11) == MIB and not cache.placement.shares

    in_core(settings, run)
