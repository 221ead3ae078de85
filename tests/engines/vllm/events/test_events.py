"""A router sees what kvtier holds. tests/real_engines has the same with real vLLM and routers."""

import itertools
import random
import threading
from types import SimpleNamespace

import pytest

import kvtier
from kvtier.core import owners
from tests.engines.vllm.configs import full, sliding
from tests.engines.vllm.engine import Engine
from tests.engines.vllm.events.routers import Cleared, PublishingEngine, package
from tests.engines.vllm.models import adapter
from tests.support.daemon import Daemon, wait_until
from tests.support.kv import tokens_for
from tests.support.tenants import TenantsDaemon

PROMPT, OTHER = tokens_for(1, 513), tokens_for(2, 513)
SECRET = "the secret of a gateway and its engines"


@pytest.fixture(scope="module")
def _own():
    daemon = Daemon(host_memory="16MiB", disk_size="64MiB", write_delay=0).start()
    yield daemon
    daemon.close()


@pytest.fixture
def own(_own):
    """A daemon that a test may stop."""
    return _own if _own.process.poll() is None else _own.start()


@pytest.fixture
def start(request, own, monkeypatch, caplog):
    monkeypatch.setattr(package.start, "_USED", {})
    monkeypatch.setattr(package.publisher, "START_SECONDS", 0)
    monkeypatch.setattr(package.publisher, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(package.publisher, "OUTAGE_SECONDS", 60)
    engines = []

    def start(settings=None, **options):
        patient = {"address": own.address, "lookup_timeout": 30, "timeout": 30, "event_repeat": 0}
        engines.append(PublishingEngine(request.node.nodeid, patient | (settings or {}), **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
    assert [engine.router.faults for engine in engines] == [[]] * len(engines)
    assert not [record for record in caplog.get_records("call") if record.exc_info]
    assert "kvtier-events" not in [thread.name for thread in threading.enumerate()]


def expect(engine, request, **tokens):
    wait_until(lambda: engine.announced(request) == tokens)


def delete(daemon, session):
    daemon.cache(kvtier.ModelSpec("any", 1, 1, 1, "uint8")).delete(session)


def test_an_idle_engine_tells_of_each_move_and_of_a_delete(start, own, session):
    engine = start()
    first = engine.run(tokens_for(1, 300), 1, session)
    expect(engine, first, CPU=288)
    # Its short last chunk is replaced by a whole one, which has the same blocks and more.
    second = engine.run(first.all_token_ids + tokens_for(2, 300), 1, session)
    expect(engine, second, CPU=592)
    wait_until(lambda: engine.router.blocks == 592 // 16)
    own.move(session, "disk")
    expect(engine, second, STORAGE=592)
    assert engine.run(second.all_token_ids, 1, session).promised == 592
    expect(engine, second, CPU=592)
    delete(own, session)
    wait_until(lambda: not engine.router.blocks)


def test_prompts_that_part_in_mid_chunk_keep_the_blocks_that_they_share(start, own, session):
    engine = start()
    ours = engine.run(PROMPT, 1, session)
    theirs = engine.run(PROMPT[:100] + OTHER[100:], 1, session + " too")
    expect(engine, theirs, CPU=512)
    delete(own, session + " too")
    expect(engine, theirs, CPU=96)
    assert engine.announced(ours) == {"CPU": 512}


def test_an_engine_announces_what_another_has_saved_before_or_after_its_start(start):
    first = start()
    early = first.run(PROMPT[:500], 1)
    expect(first, early, CPU=496)
    second = start(seed="another")
    expect(second, early, CPU=496)
    late = first.run(PROMPT + OTHER, 1)
    expect(second, late, CPU=1024)
    assert second.run(late.all_token_ids, 1).promised == 1024
    stranger = start(weights="second")
    expect(stranger, stranger.run(OTHER, 1), CPU=512)
    assert stranger.router.blocks == 512 // 16


def test_salts_adapters_and_images_are_told_by_no_other_engine(start, tmp_path):
    engine, other = start(), start()
    names = [named(adapter(tmp_path, at, "one"), f"name-{at}") for at in (1, 2)]
    private = [
        engine.run(PROMPT, 1, cache_salt="secret"),
        *(engine.run(PROMPT, 1, lora=lora) for lora in names),
    ]
    pictured = engine.run(PROMPT, 1, images=[(300, 20, "cat")])
    for request in (*private, pictured):
        expect(engine, request, CPU=512)
    assert {event.lora_name for event in engine.router.stores} == {None, "name-1", "name-2"}
    expect(other, engine.run(OTHER, 1), CPU=512)
    assert other.announced(pictured) == {"CPU": 256}
    assert other.router.blocks == (512 + 256) // 16
    assert other.run(PROMPT, 1, cache_salt="secret").promised == 512
    expect(other, private[0], CPU=512)


def named(lora, name):
    return SimpleNamespace(**vars(lora), name=name, adapter_id=lora.lora_int_id)


def test_kv_of_replaced_weights_and_adapters_is_withdrawn(start, tmp_path):
    engine = start()
    plain = engine.run(PROMPT, 1)
    adapted = engine.run(PROMPT, 1, lora=named(adapter(tmp_path, 1, "one"), "live"))
    expect(engine, adapted, CPU=512)
    engine.run(OTHER, 1, lora=named(adapter(tmp_path, 1, "two", load_inplace=True), "live"))
    expect(engine, adapted)
    assert engine.announced(plain) == {"CPU": 512}
    engine.update("second")
    expect(engine, engine.run(OTHER, 1), CPU=512)
    assert engine.router.blocks == 512 // 16
    engine.update("first")
    engine.run([1, 2], 1)
    expect(engine, plain, CPU=512)


def test_an_invalidate_withdraws_all_and_later_kv_is_announced(start, own, request):
    engine = start()
    expect(engine, engine.run(PROMPT, 1), CPU=512)
    own.invalidate(request.node.nodeid)
    wait_until(lambda: not engine.router.blocks)
    expect(engine, engine.run(OTHER, 1), CPU=512)


def test_all_is_said_again_after_vllm_has_cleared_its_own_cache(start):
    engine = start()
    turn = engine.run(PROMPT, 1)
    expect(engine, turn, CPU=512)
    engine.kv_event_publisher.publish(SimpleNamespace(events=[Cleared()]))
    expect(engine, turn, CPU=512)
    assert len(engine.router.stores) == 4


def test_a_router_that_comes_late_catches_up(start):
    engine, witness = start({"event_repeat": 0.05}), start()
    engine.router.is_deaf = True
    turn = engine.run(PROMPT, 1)
    expect(witness, turn, CPU=512)
    wait_until(lambda: engine.announced(turn) or setattr(engine.router, "is_deaf", False))
    expect(engine, turn, CPU=512)
    engine.router.faults.clear()
    stores = len(engine.router.stores)
    wait_until(lambda: len(engine.router.stores) > stores + 2)


def test_after_the_daemon_s_restart_routers_see_what_it_has_kept(start, own, monkeypatch):
    engine = start()
    kept, salted = engine.run(PROMPT, 1), engine.run(PROMPT, 1, cache_salt="salt")
    expect(engine, salted, CPU=512)
    own.restart(write_delay=3600)
    for turn in (kept, salted):
        expect(engine, turn, STORAGE=512)
    expect(start(), kept, STORAGE=512)

    engine = start()
    lost = engine.run(OTHER, 1)
    expect(engine, lost, CPU=512)
    monkeypatch.setattr(package.publisher, "OUTAGE_SECONDS", 0.2)
    own.kill()
    wait_until(lambda: not engine.router.blocks)
    monkeypatch.setattr(package.publisher, "OUTAGE_SECONDS", 60)
    own.start(write_delay=0)
    expect(engine, kept, STORAGE=512)
    assert engine.announced(lost) == {}


def test_only_the_layers_that_attend_all_the_way_are_announced(start):
    engine = start(specs=[sliding(64), full()], tensor=2)
    expect(engine, engine.run(PROMPT, 1), CPU=512)
    assert {(it.group_idx, it.kv_cache_spec_kind) for it in engine.router.stores} == {
        (1, "FullAttentionSpec")
    }


def test_hashes_that_cover_the_next_tokens_are_the_engine_s_own(start):
    engine = start(lookahead=3)
    turns = [engine.run(PROMPT[:512] + OTHER[at : at + 17], 1) for at in (0, 100)]
    for turn in turns:
        expect(engine, turn, CPU=512)
    assert engine.router.stores[0].lookahead_token_ids[:2] == [PROMPT[16:19], PROMPT[32:35]]


def test_an_engine_that_only_saves_announces_nothing(start):
    producer = start(changes={"kv_transfer_config.is_kv_consumer": False})
    consumer = start(changes={"kv_transfer_config.is_kv_producer": False})
    expect(consumer, producer.run(PROMPT, 1), CPU=512)
    assert not producer.router.stores


def test_without_events_nothing_runs_and_no_tokens_are_listed(start, own, request):
    silent = Engine(request.node.nodeid, {"address": own.address, "lookup_timeout": 30})
    opted_out = start({"events": False})
    turns = [silent.run(PROMPT, 1), opted_out.run(OTHER, 1)]
    silent.close()
    assert "kvtier-events" not in [thread.name for thread in threading.enumerate()]
    engine = start(changes={"kv_transfer_config.is_kv_producer": False})
    assert engine.run(PROMPT, 1).promised == 512
    expect(engine, turns[0], CPU=512)
    assert engine.announced(turns[1]) == {}


def test_tenants_and_untrusted_workers_hear_of_no_other_s_tokens(start, monkeypatch):
    daemon = TenantsDaemon("ann", "bob", event_tokens=2048, disk_size=0)
    with daemon.settings["tokens_file"].open("a") as tokens:
        tokens.write("ann worker guest-0123456789abcdef\n")

    def start_as(name):
        monkeypatch.setenv("KVTIER_TOKEN", f"{name}-0123456789abcdef")
        return start({"address": daemon.address})

    try:
        daemon.start()
        ann, bob, guest = map(start_as, ("ann", "bob", "guest"))
        hers, his = ann.run(PROMPT, 1), bob.run(OTHER, 1)
        expect(ann, hers, CPU=512)
        expect(bob, his, CPU=512)
        visit = guest.run(OTHER[:257], 1)
        for engine in (guest, ann):
            expect(engine, visit, CPU=256)
        assert [it.router.blocks * 16 for it in (ann, bob, guest)] == [768, 512, 256]
        # Past the limit, the tenant that has listed the most loses its oldest.
        for seed in range(3, 6):
            expect(ann, ann.run(tokens_for(seed, 513), 1), CPU=512)
        wait_until(lambda: ann.router.blocks * 16 == 2048 - 512)
        assert (ann.announced(hers), bob.announced(his)) == ({}, {"CPU": 512})
    finally:
        daemon.close()


def test_a_gateway_s_tenants_are_announced_by_their_own_engine_alone(start, own, monkeypatch):
    monkeypatch.setenv(owners.SECRET_VARIABLE, SECRET)
    engine, other = start(), start()
    params = owners.signed_params(owners.Owner("chat", "acme"), None, SECRET.encode())
    turn = engine.run(PROMPT, 1, kv_transfer_params=params)
    expect(engine, turn, CPU=512)
    expect(other, engine.run(OTHER, 1), CPU=512)
    assert other.announced(turn) == {}
    assert own.admin("--tenant", "acme", "delete", "chat").returncode == 0
    expect(engine, turn)


def test_under_eviction_routers_end_up_with_what_a_request_would_hit(start, make_daemon):
    daemon = make_daemon(host_memory="512KiB", disk_size=0).start()
    engines = [start({"address": daemon.address}, seed=seed) for seed in "ab"]
    prober = start(
        {"address": daemon.address}, changes={"kv_transfer_config.is_kv_producer": False}
    )
    dice, turns = random.Random(1), []
    for seed in range(24):
        head = dice.choice(turns).all_token_ids[: dice.randrange(1200)] if turns else []
        turns.append(dice.choice(engines).run(head + tokens_for(seed, 2000), 1))

    def agree(turn):
        held = prober.add([*turn.all_token_ids, 1], 1)
        prober.await_lookups()
        hit = prober.connector.get_num_new_matched_tokens(held, 0)[0]
        prober.finish(held, "abort")
        seen = [sum(engine.announced(turn).values()) for engine in engines]
        # Routers also see the blocks before the place where an old chunk parts from this prompt.
        return all(hit <= tokens < hit + 256 for tokens in seen)

    assert daemon.counter("evicted_chunks.host")
    expect(engines[0], turns[-1], CPU=(turns[-1].num_tokens - 1) // 16 * 16)
    for turn in turns[::4]:
        wait_until(lambda turn=turn: agree(turn))


def test_kv_that_expires_is_withdrawn(start, make_daemon):
    engine = start({"address": make_daemon(disk_size=0, kv_ttl="0.5s").start().address})
    wait_until(lambda: engine.announced(engine.run(PROMPT, 1)) == {"CPU": 512})
    wait_until(lambda: not engine.router.blocks)


def test_a_walk_over_all_chunks_rests_between_short_pieces(monkeypatch):
    looked_at, pieces = 0, [0]

    class Counted(SimpleNamespace):
        def __getattribute__(self, name):
            nonlocal looked_at
            looked_at += name == "depth"
            return super().__getattribute__(name)

    clock = SimpleNamespace(thread_time=lambda: 0, sleep=lambda _: pieces.append(looked_at))
    monkeypatch.setattr(package.pacing, "time", clock)
    dice, moved = random.Random(1), []
    follower = package.follower.Follower(None, None, 0, lambda it: moved.append(it.depth))
    for key in (dice.randbytes(32) for _ in range(5000)):
        follower._chunks[key] = (Counted(key=key, depth=dice.randrange(300)),)
    follower.forget(lambda chunk: True)
    assert len(moved) == 5000 and moved == sorted(moved, reverse=True) and not follower._chunks
    assert max(b - a for a, b in itertools.pairwise([*pieces, looked_at])) <= 512
