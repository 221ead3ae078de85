"""A copy that races with reuse, and workers that die with leases open."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvtier
from kvtier.wire.messages import encode_spec
from kvtier.wire.v1 import cache_pb2 as pb
from tests.support.daemon import Daemon, wait_until
from tests.support.kv import CHUNK, SPEC, kv_for, restore, save, tokens_for
from tests.support.workers import Hold, at_step, resume, stopped_worker

# The pool holds 16 chunks, and one worker's window 4 of them.
WINDOW = 4 * CHUNK


@pytest.fixture(scope="module")
def _small():
    daemon = Daemon(host_memory="1MiB").start()
    yield daemon
    daemon.close()


@pytest.fixture
def small(_small):
    _small.invalidate(SPEC.name)
    yield _small
    _small.assert_sound()


def churn(cache, session):
    """Fill every page that is to be had, three times over, and read it all back."""
    for seed in range(100, 106):
        tokens = tokens_for(seed, 8 * CHUNK)
        assert save(cache, f"{session}/{seed}", tokens).stored == len(tokens)
        assert restore(cache, f"{session}/{seed}", tokens).ready == len(tokens)


def assert_churn_is_whole(cache, session):
    for seed in reversed(range(100, 106)):
        assert restore(cache, f"{session}/{seed}", tokens_for(seed, 8 * CHUNK)).ready == 8 * CHUNK


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_stopped_reader_gets_exact_bytes_however_the_pool_churns(small, session, tier):
    cache, count = small.cache(SPEC), 3 * WINDOW
    save(cache, session, tokens_for(1, count))
    small.move(session, tier)
    with stopped_worker(small, "restore", session, 1, count) as reader:
        assert 0 < small.status()["leased_bytes"] <= 2**20 // 4
        churn(cache, session)
        assert resume(reader) == count


def test_a_stopped_reader_keeps_its_window_when_the_session_is_deleted(small, session):
    cache = small.cache(SPEC)
    save(cache, session, tokens_for(1, 3 * WINDOW))
    with stopped_worker(small, "restore", session, 1, 3 * WINDOW) as reader:
        assert cache.delete(session)
        churn(cache, session)
        assert resume(reader) == WINDOW


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_late_writer_damages_nothing(small, session, is_deleted):
    cache, tokens = small.cache(SPEC), tokens_for(1, 2 * WINDOW)
    with stopped_worker(small, "save", session, 1, len(tokens)) as writer:
        assert cache.history(session) == tokens
        assert restore(cache, session, tokens).ready == 0
        if is_deleted:
            assert cache.delete(session)
        churn(cache, session)
        stored = resume(writer)
    assert stored == cache.lookup(tokens) == (0 if is_deleted else len(tokens))
    assert restore(cache, None, tokens, tokens=tokens).ready == stored
    assert_churn_is_whole(cache, session)


def test_a_late_writer_does_not_overwrite_the_first(daemon, cache, session):
    tokens = tokens_for(1, 600)
    with Hold() as hold:
        late = cache.submit_save(session, tokens, kv_for(tokens, cache.spec, "other rounding"))
        hold.wait_until_reached()
        assert save(daemon.cache(cache.spec), session, tokens).stored == 600
    assert late.result().stored == 600
    assert restore(cache, session, tokens).by_tier == {"host": 600}


def test_kv_may_be_overwritten_as_soon_as_a_save_returns(small, session):
    cache, tokens = small.cache(SPEC), tokens_for(1, 40 * CHUNK)
    kv = kv_for(tokens)
    cache.save(session, tokens, kv)
    for pair in kv:
        for tensor in pair:
            tensor.fill(0)
    assert restore(cache, session, tokens).ready == len(tokens)


@pytest.mark.parametrize("by", ["append", "edit"])
def test_a_slow_save_that_is_overtaken_leaves_nothing_behind_a_delete(daemon, cache, session, by):
    slow = tokens_for(1, 600)
    fast = tokens_for(1, 900) if by == "append" else [*slow[:300], *tokens_for(2, 600)]
    with Hold() as hold:
        late = cache.submit_save(session, slow, kv_for(slow, cache.spec))
        hold.wait_until_reached()
        save(daemon.cache(cache.spec), session, fast, replace=True)
    late.result()
    assert cache.history(session) == fast
    assert restore(cache, session, fast).by_tier == {"host": 900}
    assert cache.delete(session)
    assert cache.lookup(slow) == cache.lookup(fast) == 0


@pytest.mark.parametrize("forget", ["drop", "delete"])
def test_a_slow_save_that_outlasts_an_edit_and_a_delete_leaves_nothing(
    daemon, cache, session, forget
):
    slow, other = tokens_for(1, 900), daemon.cache(cache.spec)
    save(cache, session, slow[:600])
    with Hold() as hold:
        late = cache.submit_save(session, slow, kv_for(slow, cache.spec))
        hold.wait_until_reached()
        save(other, session, [*slow[:300], *tokens_for(2, 600)], replace=True)
        assert getattr(other, forget)(session)
    late.result()
    assert cache.lookup(slow) == 0


@pytest.mark.parametrize(("step", "window"), [("granted", 1), ("copied", 1), ("copied", 2)])
def test_a_killed_writer_leaves_only_what_it_committed(small, session, step, window):
    cache, tokens = small.cache(SPEC), tokens_for(1, 3 * WINDOW)
    with stopped_worker(small, "save", session, 1, len(tokens), step, window) as writer:
        assert small.status()["leases"] == 1
        writer.kill()
    small.assert_idle()
    assert cache.history(session) == tokens
    assert restore(cache, session, tokens).ready == (window - 1) * WINDOW
    assert save(cache, session, tokens).stored == len(tokens)
    assert restore(cache, session, tokens).by_tier == {"host": len(tokens)}


@pytest.mark.parametrize(
    ("tier", "step", "window"), [("host", "granted", 1), ("disk", "copied", 2)]
)
def test_a_killed_reader_gives_its_pages_back(small, session, tier, step, window):
    cache, tokens = small.cache(SPEC), tokens_for(1, 3 * WINDOW)
    save(cache, session, tokens)
    small.move(session, tier)
    connections = small.status()["connections"]
    with stopped_worker(small, "restore", session, 1, len(tokens), step, window) as reader:
        assert small.status()["leases"] == 1
        reader.kill()
    small.assert_idle()
    assert small.status()["connections"] == connections
    whole_pool = tokens_for(2, 16 * CHUNK)
    save(cache, session + "next", whole_pool)
    assert restore(cache, session + "next", whole_pool).by_tier == {"host": 16 * CHUNK}
    assert restore(cache, session, tokens).by_tier == {"disk": len(tokens)}


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("step", ["granted", "copied"])
def test_an_interrupted_call_releases_its_lease(daemon, cache, session, step):
    tokens = tokens_for(1, 600)
    with at_step(step, interrupt), pytest.raises(KeyboardInterrupt):
        save(cache, session, tokens)
    daemon.assert_idle()
    assert restore(cache, session, tokens).ready == 0
    assert save(cache, session, tokens).stored == 600
    with at_step(step, interrupt), pytest.raises(KeyboardInterrupt):
        restore(cache, session, tokens)
    daemon.assert_idle()
    assert restore(cache, session, tokens).by_tier == {"host": 600}


def test_a_lookup_pins_nothing(daemon, cache, session):
    tokens = tokens_for(1, 600)
    save(cache, session, tokens)
    daemon.assert_idle()
    assert cache.lookup(tokens) == 512
    status = daemon.status()
    assert status["leases"] == status["leased_bytes"] == 0


def test_a_repeated_or_early_release_is_harmless(small, session):
    cache, tokens = small.cache(SPEC), tokens_for(1, 600)
    save(cache, session, tokens)
    with cache._link.lease(cache._link.deadline(20)) as lease:
        epoch = small.call(pb.BindRequest(spec=encode_spec(SPEC)), pb.BindResponse)["epoch"]
        binding = pb.Binding(spec=encode_spec(SPEC), epoch=epoch)
        request = pb.RestoreRequest(binding=binding, session=session, limit=600, lease=lease.id)
        assert len(small.call(request, pb.RestoreResponse)["window"]["slots"]) == 3
        with Hold() as hold, ThreadPoolExecutor() as threads:
            other = threads.submit(restore, small.cache(SPEC), session, tokens)
            hold.wait_until_reached()
            for _ in range(3):
                small.call(pb.ReleaseRequest(lease=lease.id), pb.ReleaseResponse)
            assert small.status()["leases"] == 1
            churn(cache, session)
            hold.let_go()
        assert other.result().by_tier == {"host": 600}
        # A request that arrives after its release would hold pages that nobody gives back.
        with pytest.raises(kvtier.Unavailable, match="released"):
            small.call(request, pb.RestoreResponse)


def test_a_client_that_is_dropped_without_close_disconnects(small, session):
    connections = small.status()["connections"]
    cache = kvtier.Client(small.address).cache(SPEC)
    save(cache, session, tokens_for(1, 600))
    assert small.status()["connections"] == connections + 1
    del cache
    wait_until(lambda: small.status()["connections"] == connections)
