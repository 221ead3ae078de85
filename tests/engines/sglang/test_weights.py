"""KV is named by the weights in memory. A page of other weights fails the engine's byte check."""

import pytest
import torch

from kvtier.engines.sglang import updates
from kvtier.engines.sglang.ranks import Ranks
from tests.engines.sglang.engine import page_hashes
from tests.engines.sglang.scheduler import REQUESTS, Scheduler, adapter

KEYS, MORE = page_hashes(0, 3), page_hashes(1, 3)


@pytest.fixture
def serve(start):
    return lambda *value, options=None, **settings: start(
        scheduler=Scheduler(*value, **settings), **options or {}
    )


@pytest.fixture
def passes(monkeypatch):
    """Gets an entry for each pass over the weights."""
    seen, read = [], updates.read_weights
    monkeypatch.setattr(updates, "read_weights", lambda one: seen.append(one) or read(one))
    return seen


def through(name):
    return lambda scheduler: scheduler.update(1, name)


def in_a_session(scheduler):
    scheduler.flush_cache()
    scheduler.begin()
    for value in (5, 1):
        scheduler.update(value, "UpdateWeightsFromTensorReqInput", flush=False)
    scheduler.end()


def directly_and_flushed(scheduler):
    scheduler.write(1)
    scheduler.flush_cache()


def flushed_and_directly(scheduler):
    scheduler.flush_cache()
    scheduler.write(1)
    scheduler.call("ContinueGenerationReqInput")


def failing_halfway(scheduler):
    with pytest.raises(ZeroDivisionError):
        scheduler.call("UpdateWeightsFromIPCReqInput", lambda: (scheduler.write(1), 1 / 0))
    scheduler.flush_cache()


UPDATES = {name: through(name) for name in REQUESTS if "LoRA" not in name} | {
    way.__name__: way
    for way in (in_a_session, directly_and_flushed, flushed_and_directly, failing_halfway)
}


@pytest.mark.parametrize("way", UPDATES)
def test_new_weights_miss_poison_nobody_and_share_again(serve, way):
    ours, theirs = serve(), serve()
    assert ours.backup(KEYS) == 3
    UPDATES[way](ours.scheduler)
    assert (ours.prefetch(KEYS), ours.backup(MORE)) == (0, 3)
    assert (theirs.prefetch(KEYS), theirs.prefetch(MORE)) == (3, 0)
    theirs.scheduler.update(1)
    assert theirs.prefetch(MORE) == 3
    ours.scheduler.update(0)
    assert ours.prefetch(KEYS) == 3


def test_what_is_in_the_key(serve):
    named = {"options": {"revision": "v1"}}
    serve(**named).backup(KEYS)
    assert serve(context=128, weight_version="7", **named).prefetch(KEYS) == 3
    others = [serve(), serve(1.0, **named), serve(theta=1.0, **named)]
    others.append(serve(kv_cache_dtype="fp8_e4m3", **named))
    others.append(serve(kv_layout="v41", **named))
    assert [other.prefetch(KEYS) for other in others] == [0] * 5


def test_copies_of_a_folder_share(serve, tmp_path, daemon):
    first, second = (serve(options={"model": str(tmp_path / name)}) for name in "ab")
    assert first.backup(KEYS) == second.prefetch(KEYS) == 3
    assert daemon.invalidate("toy-3x8")["chunks"] == 3


@pytest.mark.parametrize("cached_by", ["backup", "prefetch"])
def test_until_a_flush_kv_that_may_rest_on_old_kv_is_not_stored(serve, caplog, cached_by):
    serve().backup(KEYS)
    ours, theirs = serve(), serve()
    theirs.scheduler.update(1)
    assert getattr(ours, cached_by)(KEYS) == theirs.backup(KEYS) == 3
    for _ in range(2):
        ours.scheduler.update(1, flush=False)
        assert (ours.prefetch(KEYS), ours.backup(MORE)) == (3, 0)
    assert caplog.text.count("/flush_cache") == 1
    ours.scheduler.flush_cache()
    assert ours.backup(MORE) == theirs.prefetch(MORE) == 3


@pytest.mark.parametrize("runs_meanwhile", [False, True])
def test_the_same_weights_need_no_flush_unless_others_ran_meanwhile(serve, runs_meanwhile):
    engine = serve()
    engine.backup(KEYS)
    engine.scheduler.begin()
    engine.scheduler.write(1)
    assert engine.prefetch(KEYS) == engine.load(KEYS) == 0
    if runs_meanwhile:
        assert engine.backup(MORE) == 0
    engine.scheduler.write(0)
    engine.scheduler.end()
    assert (engine.prefetch(KEYS), engine.backup(MORE)) == (3, 0 if runs_meanwhile else 3)


def test_an_update_costs_one_pass_and_released_memory_is_not_read(serve, passes):
    engine = serve()
    scheduler, released = engine.scheduler, engine.scheduler.weight_updater.offload_tags
    assert engine.backup(KEYS) == engine.prefetch(KEYS) == 3 and len(passes) == 1
    scheduler.begin()
    for _ in range(5):
        scheduler.update(0, "UpdateWeightsFromDistributedReqInput")
    scheduler.end()
    assert len(passes) == 2
    scheduler.call("ReleaseMemoryOccupationReqInput", lambda: released.add("weights"))
    scheduler.flush_cache()
    assert engine.prefetch(KEYS) == 0 and len(passes) == 2
    scheduler.call("ResumeMemoryOccupationReqInput", released.clear)
    assert engine.prefetch(KEYS) == engine.backup(MORE) == 3 and len(passes) == 3


def test_a_pass_that_fails_is_a_miss_until_the_next(serve, monkeypatch):
    engine = serve()
    engine.backup(KEYS)
    with monkeypatch.context() as patch:
        patch.setattr(updates, "read_weights", lambda _: 1 / 0)
        engine.scheduler.update(1)
    assert engine.prefetch(KEYS) == engine.backup(KEYS) == 0
    engine.scheduler.flush_cache()
    assert (engine.prefetch(KEYS), engine.backup(KEYS), engine.prefetch(KEYS)) == (0, 3, 3)


def test_each_rank_names_its_kv_by_all_shards(start, monkeypatch):
    def engine():
        store, shards, ranks = torch.distributed.HashStore(), [Scheduler(), Scheduler()], []
        for rank, shard in enumerate(shards):
            assert not ranks or ranks[0].lookup(KEYS) == 0
            monkeypatch.setattr(Ranks, "of_process", lambda rank=rank: Ranks(store, rank, 2))
            shard.shards = shards
            ranks.append(start(scheduler=shard, config={"pp_size": 2, "pp_rank": rank}))
        return ranks

    (first, second), (other, _) = engine(), engine()
    assert first.backup(KEYS) == other.prefetch(KEYS) == 3
    # The update reaches one stage after the other, and changes only the second's shard.
    first.scheduler.update(0)
    assert first.prefetch(KEYS) == first.backup(MORE) == 0
    second.scheduler.update(1)
    assert (first.prefetch(KEYS), first.backup(MORE), other.prefetch(MORE)) == (0, 3, 0)
    second.backup(MORE)
    for rank, value in ((first, 0), (second, 2)):
        rank.scheduler.update(value, flush=False)
    assert first.backup(KEYS) == 0


def test_caching_resumes_after_an_invalidate(serve, daemon, model):
    first, second = serve(), serve()
    for _ in range(2):
        assert (first.prefetch(KEYS), second.prefetch(KEYS)) == (0, 0)
        assert first.backup(KEYS) == second.prefetch(KEYS) == 3
        assert daemon.invalidate(model)["chunks"] == 3


def test_a_backend_that_is_attached_later_knows_of_updates_before_it(start):
    scheduler = Scheduler()
    scheduler.init_request_dispatcher()
    scheduler.forward_ct = 9
    first = start(scheduler=scheduler)
    assert first.backup(KEYS) == 3
    first.storage.close()
    scheduler.update(1, flush=False)
    second = start(scheduler=scheduler)
    assert second.prefetch(KEYS) == second.backup(KEYS) == 0


def test_weights_that_cannot_be_read_are_shared_only_by_a_revision(serve, caplog):
    def pair(**options):
        return (serve(kt_weight_path="experts", options=options) for _ in range(2))

    first, second = pair()
    assert (first.backup(KEYS), first.prefetch(KEYS), second.prefetch(KEYS)) == (3, 3, 0)
    assert "kt_weight_path" in caplog.text
    first, second = pair(revision="v1")
    assert first.backup(KEYS) == second.prefetch(KEYS) == 3
    second.scheduler.update(0)
    assert second.prefetch(KEYS) == 0


def test_a_weight_that_a_kernel_has_taken_is_one_that_cannot_be_read(start, caplog):
    schedulers = Scheduler(), Scheduler()
    for scheduler in schedulers:
        scheduler.model.down_proj = torch.nn.ParameterDict({"weight": torch.empty(0)})
    first, second = (start(scheduler=scheduler) for scheduler in schedulers)
    assert (first.backup(KEYS), first.prefetch(KEYS), second.prefetch(KEYS)) == (3, 3, 0)
    assert "down_proj.weight" in caplog.text


def test_an_adapter_is_named_by_its_content_when_it_is_loaded(serve):
    mapped, loaded = torch.ones(4), {}
    loaded["a"] = adapter(mapped)
    ours = serve(adapters=loaded).scheduler
    theirs = serve(adapters={"a": adapter(torch.zeros(4))}).scheduler
    mapped.zero_()
    assert loaded["a"].layers[0].weights["q_proj.lora_A"].tolist() == [1] * 4
    more = {"b": adapter(mapped), "c": adapter(mapped, alpha=16)}
    ours.call("LoadLoRAAdapterReqInput", lambda: loaded.update(more))
    assert len({ours.extra_key(each) for each in "abc"}) == 3
    assert ours.extra_key("b") == theirs.extra_key("a")
    assert ours.extra_key("a").startswith("mine") and ours.extra_key(None) is None
