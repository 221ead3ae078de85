import contextlib
import dataclasses

import pytest

import kvtier
from kvtier.wire.v1 import cache_pb2 as pb
from tests.support.damage import flip_chunk
from tests.support.kv import CHUNK, kv_for, restore, save, tokens_for
from tests.support.raw import RawWorker
from tests.support.tls import NetworkDaemon
from tests.support.watching import families, scrape

TOKENS = tokens_for(1, 4 * CHUNK)


@contextlib.contextmanager
def gains(daemon):
    """Is filled at the end, with how much each series has grown."""
    daemon.assert_idle()
    before, grown = scrape(daemon), {}
    yield grown
    daemon.assert_idle()
    for key, value in scrape(daemon).items():
        if value != before.get(key, 0):
            grown[key] = value - before.get(key, 0)


def under(grown, name):
    return {
        key.split(" ", 1)[1]: value for key, value in grown.items() if key.startswith(f"{name} ")
    }


def account(grown):
    """Hits by tier and misses by reason, which must make up all that was asked for."""
    parts = under(grown, "hit_tokens_total") | under(grown, "miss_tokens_total")
    assert sum(parts.values()) == grown["requested_tokens_total"]
    return parts


def test_hits_and_their_times_go_to_the_tiers_that_served(watched, cache, session):
    save(cache, session, TOKENS)
    watched.move(session, "disk")
    with gains(watched) as grown:
        assert restore(cache, session, TOKENS, limit=CHUNK).by_tier == {"disk": CHUNK}
        assert restore(cache, session, TOKENS).by_tier == {"host": CHUNK, "disk": 3 * CHUNK}
        assert restore(cache, session, TOKENS, start=10).loaded == 4 * CHUNK - 10
    assert account(grown) == {"host": 5 * CHUNK - 10, "disk": 4 * CHUNK}
    assert under(grown, "restore_seconds_count") == {"host": 1, "disk": 2}
    assert 0 < grown["restore_seconds_sum disk"] < 60
    assert grown["restores_total"] == grown["calls_total OK Cache/Restore"] == 3
    assert grown["call_seconds_count Cache/Restore"] == 3


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (TOKENS, {"host": 500, "unsaved": 100, "new": 424}),
        ([*TOKENS[:300], *range(400)], {"host": 300, "diverged": 300, "new": 100}),
        ([*TOKENS[:550], *range(10)], {"host": 500, "unsaved": 50, "diverged": 10}),
    ],
)
def test_each_missed_token_has_one_reason(watched, cache, session, prompt, expected):
    cache.save(session, TOKENS[:600], kv_for(TOKENS[:500], cache.spec))
    with gains(watched) as grown:
        restore(cache, session, prompt, tokens=prompt)
        cache.lookup(prompt, session_id=session)
    assert account(grown) == expected
    as_lookup = {"stored" if name == "host" else name: count for name, count in expected.items()}
    assert under(grown, "lookup_tokens_total") == as_lookup


def test_misses_without_a_history_and_after_a_drop_or_an_invalidation(watched, cache, session):
    save(cache, session, TOKENS[:CHUNK])
    with gains(watched) as grown:
        restore(cache, None, TOKENS, tokens=TOKENS)
        cache.drop(session)
        restore(cache, session, TOKENS, limit=100)
        watched.invalidate(cache.spec.name)
        with pytest.warns(match="invalidate"):
            restore(cache, session, TOKENS, limit=7)
    expected = {"host": CHUNK, "no_history": 3 * CHUNK, "unsaved": 100, "invalidated": 7}
    assert account(grown) == expected


def split_restore(daemon, spec, session, is_patient):
    """As a worker that can compute, and that either waits for all or soon needs nothing more."""
    with RawWorker(daemon.tcp, spec) as worker:
        lease = worker.new_lease()
        request = pb.RestoreRequest(
            binding=worker.binding, session=session, limit=2**24, lease=lease, can_prefill=True
        )
        window = worker.call(request, pb.RestoreResponse).window
        while is_patient and not window.last:
            window = worker.advance(lease, window)
        worker.release(lease)


def test_what_a_split_did_not_wait_for_is_recomputed(watched, cache, session):
    save(cache, session, TOKENS)
    watched.move(session, "disk")
    restore(cache, session, TOKENS, limit=CHUNK)
    with gains(watched) as grown:
        split_restore(watched, cache.spec, session, is_patient=False)
    assert account(grown) == {"host": CHUNK, "recomputed": 3 * CHUNK}


@pytest.mark.parametrize("can_prefill", [False, True])
def test_a_damaged_chunk_is_unread_and_then_evicted(watched, cache, session, can_prefill):
    save(cache, session, TOKENS)
    watched.move(session, "disk")
    flip_chunk(watched, TOKENS, 2, cache.spec)
    with gains(watched) as grown:
        if can_prefill:
            split_restore(watched, cache.spec, session, is_patient=True)
        else:
            restore(cache, session, TOKENS)
    unread = CHUNK if can_prefill else 2 * CHUNK
    assert account(grown) == {"disk": 4 * CHUNK - unread, "unread": unread}
    assert grown["damaged_chunks_total disk"] == 1
    with gains(watched) as grown:
        restore(cache, session, TOKENS)
    assert account(grown) == {"host": 2 * CHUNK, "evicted": 2 * CHUNK}


def test_prefills_that_workers_report_are_rebuilds(watched, cache):
    # Other tests' reports may still be on their way, but none of those takes seconds.
    with gains(watched) as grown:
        cache.report(prefills=[(0, 1000, 7.0), (1000, 1500, 20.0)])
    slow = {le: grown.get(f"rebuild_seconds_bucket {le}", 0) for le in ("5.0", "10.0", "30.0")}
    assert (slow["10.0"] - slow["5.0"], slow["30.0"] - slow["10.0"]) == (1, 1)
    assert grown["rebuilt_tokens_total"] >= 1500


def test_a_failed_call_counts_under_its_code(watched, cache):
    with gains(watched) as grown, pytest.raises(kvtier.SessionNotFound):
        cache.history("nobody")
    assert grown["calls_total NOT_FOUND Cache/GetHistory"] == 1
    assert "call_seconds_count Cache/GetHistory" not in grown


def test_levels_and_evictions_agree_with_status(watched, cache, session):
    with gains(watched) as grown:
        for number in range(5):
            save(cache, f"{session}{number}", tokens_for(number, 16 * CHUNK))
        watched.flush()
    now, status = scrape(watched), watched.status()
    assert grown["evicted_chunks_total host"] >= 16
    assert grown["written_bytes_total disk"] >= grown["saved_bytes_total"] == 5 * 2**20
    assert set(under(now, "tier_fill_ratio")) == {"host", "disk"}
    for name in ("host", "disk"):
        used, capacity = (status["tiers"][name][f"{what}_bytes"] for what in ("used", "capacity"))
        assert now[f"tier_used_bytes {name}"] == used > 0
        assert now[f"tier_fill_ratio {name}"] == pytest.approx(used / capacity)
        assert now[f"tier_degraded {name}"] == 0
    assert now["sessions"] == status["history"]["sessions"]


def test_no_label_holds_what_a_caller_chose(watched, spec):
    cache = watched.cache(dataclasses.replace(spec, name="chosen-model"), address=watched.unix)
    cache.report(slots=1, prefills=[(0, 10, 0.01)])
    with cache.admit("chosen-id", CHUNK):
        save(cache, "chosen-id", TOKENS[:CHUNK])
        restore(cache, "chosen-id", TOKENS[:CHUNK])
        assert [key for key in scrape(watched) if "chosen" in key or "default" in key] == []
    names = [family.name for family in families(watched)]
    assert len(names) == len(set(names))


def test_a_gpu_tier_that_could_not_start_is_degraded(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with contextlib.closing(NetworkDaemon(gpu_memory="1MiB", disk_size=0)) as daemon:
        assert under(scrape(daemon.start()), "tier_degraded") == {"host": 0, "gpu": 1}
        assert "The gpu tier: off" in daemon.admin("top").stdout
