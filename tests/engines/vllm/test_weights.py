"""KV goes by the weights that made it, whichever calls change them and in whatever order."""

import dataclasses
import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from tests.engines.vllm.configs import drafts, engine_config
from tests.engines.vllm.models import adapter
from tests.engines.vllm.stubs import envs, offloader, package
from tests.support.kv import tokens_for

PROMPT, OTHER = tokens_for(1, 600), tokens_for(2, 600)


def write(engine, weights):
    """As a trainer in the engine's process does, with no call."""
    for rank in engine.ranks:
        rank.model.load(weights)


def while_asleep(engine, weights):
    engine.sleep()
    write(engine, weights)
    engine.wake_up()


UPDATES = {
    "a call": lambda engine, weights: engine.update(weights),
    "a plain reset": lambda engine, weights: (write(engine, weights), engine.reset_prefix_cache()),
    "the connector's": lambda engine, to: (write(engine, to), engine.connector.reset_cache()),
    "sleep": while_asleep,
    "a pause": lambda engine, weights: (
        engine.executor.collective_rpc("synchronize_device"),
        write(engine, weights),
    ),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_an_update_moves_one_engine_to_the_kv_of_its_new_weights(start, update):
    ours, theirs = start(), start()
    ours.run(PROMPT, 1)
    update(ours, "first")
    assert ours.run(PROMPT, 1).promised == 592
    update(ours, "second")
    assert [ours.run(prompt, 1).promised for prompt in (PROMPT, OTHER, OTHER)] == [0, 0, 592]
    assert [theirs.run(prompt, 1).promised for prompt in (PROMPT, OTHER)] == [592, 0]
    ours.run(tokens_for(3, 600), 1)
    update(theirs, "second")
    assert theirs.run(tokens_for(3, 600), 1).promised == 592
    update(ours, "first")
    assert ours.run(OTHER, 1).promised == 592


def test_a_write_in_the_engine_s_process_needs_no_call_with_prefix_caching_off(start, monkeypatch):
    monkeypatch.setattr(envs, "VLLM_ENABLE_V1_MULTIPROCESSING", False)
    engine = start()
    for weights, hit in (("first", 0), ("second", 0), ("first", 592)):
        write(engine, weights)
        assert engine.run(PROMPT, 1).promised == hit


def test_every_rank_and_the_draft_and_the_scales_count(start):
    engine = start(tensor=2, stages=2, changes={"speculative_config": drafts("draft_model")})
    last = engine.ranks[-1]
    for change in (
        lambda: None,
        *(lambda rank=rank: rank.model.load("second") for rank in engine.ranks),
        lambda: last.draft.load("second"),
        lambda: last.model._k_scale.fill_(2),
        lambda: setattr(last.model, "_v_scale_float", 2.0),
        lambda: setattr(last.model, "use_long_rope", True),
    ):
        change()
        engine.reset_prefix_cache()
        assert [engine.run(PROMPT[:300], 1).promised for _ in "12"] == [0, 288]


def test_the_weights_are_read_once_for_many_calls_and_in_no_other_step(start, monkeypatch):
    passes, read = [], package.worker.weights.digest_tensors
    monkeypatch.setattr(
        package.worker.weights, "digest_tensors", lambda it: passes.append(1) or read(it)
    )
    engine = start()
    engine.run(PROMPT, 20)
    engine.reset_encoder_cache()
    engine.run(OTHER, 20)
    engine.sleep()
    request = engine.add(PROMPT, 20)
    engine.update("second")
    engine.update("first")
    engine.wake_up()
    assert len(passes) == 1
    engine.drain()
    assert (len(passes), request.promised) == (2, 592)


@pytest.mark.parametrize("back", [False, True], ids=["to others", "and back"])
def test_a_request_that_runs_across_an_update_keeps_only_its_history(
    start, session, histories, back
):
    engine = start(budget=200)
    request = engine.add(PROMPT, 50, session, may_mix=True)
    engine.step_until(lambda: request.num_computed_tokens)
    engine.update("second")
    engine.step()
    if back:
        engine.update("first")
    engine.drain()
    assert histories.history(session) == request.all_token_ids
    for weights in ("first", "second"):
        assert start(weights=weights).run(request.all_token_ids, 1, session).promised == 0


def test_a_call_that_changes_nothing_costs_a_running_request_nothing(start, session):
    engine = start()
    request = engine.add(PROMPT, 50, session)
    engine.step_until(lambda: request.num_output_tokens == 10)
    engine.update("first")
    assert not engine.reset_prefix_cache()
    engine.drain()
    assert engine.run(request.all_token_ids, 1, session).promised == 640


def test_what_vllm_s_own_caches_keep_across_an_update_goes_no_further(start):
    engine, image = start(caching=True), [(0, 50, "cat")]
    engine.run(PROMPT[:100], 1)
    engine.run(OTHER[:100], 1, images=image)
    engine.update("second")
    engine.run(PROMPT, 1, may_mix=True)
    engine.reset_prefix_cache()
    engine.run(OTHER, 1, images=image)
    fresh = start(weights="second")
    assert fresh.run(PROMPT, 1).promised == fresh.run(OTHER, 1, images=image).promised == 0
    engine.reset_prefix_cache()
    engine.reset_encoder_cache()
    engine.run(tokens_for(3, 600), 1, images=image)
    assert fresh.run(tokens_for(3, 600), 1, images=image).promised == 592


def test_engines_share_again_after_an_operator_s_invalidate(start, request, daemon):
    ours, theirs = start(tensor=2), start(tensor=2)
    assert [engine.run(PROMPT, 1).promised for engine in (ours, theirs)] == [0, 592]
    daemon.invalidate(request.node.nodeid)
    engines = ours, theirs, start(tensor=2)
    assert [engine.run(PROMPT, 1).promised for engine in engines] == [0, 592, 592]


def test_weights_in_the_midst_of_a_transfer_have_no_kv(start, session, histories):
    engine = start()
    engine.run(PROMPT, 1)
    engine.executor.collective_rpc(lambda rank: setattr(rank, "_weight_update_active", True))
    request = engine.run(PROMPT + OTHER, 1, session)
    assert (request.promised, histories.history(session)) == (0, request.all_token_ids)
    engine.executor.collective_rpc(lambda rank: setattr(rank, "_weight_update_active", False))
    assert engine.run(PROMPT + OTHER, 1).promised == 592


def test_engines_that_each_hold_some_experts_share_until_an_update(start, monkeypatch):
    others = ["the other's"]

    def gather(parts, ours, group):
        parts[:] = ours, *others

    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    changes = {"parallel_config.data_parallel_size": 2}
    engine = start(changes=changes)
    engine.run(PROMPT, 1)
    while_asleep(engine, "first")
    assert engine.run(PROMPT, 1).promised == start(changes=changes).run(PROMPT, 1).promised == 592
    # The call may have changed experts that this engine can't see.
    engine.update("first")
    assert [engine.run(PROMPT, 1).promised for _ in "12"] == [0, 592]
    others[0] = "changed"
    assert start(changes=changes).run(PROMPT, 1).promised == 0


def test_weights_that_lie_outside_the_parameters_count(monkeypatch):
    Swizzled = dataclasses.make_dataclass("Swizzled", ["storage"])

    def name(packed=1.0, experts=1.0, scales=1.0, on_host=1.0):
        layer, weight = torch.nn.Module(), torch.ones(3, 300)
        weight[2, 299] = packed
        layer.weight, layer.input_size = torch.nn.Parameter(torch.empty(0)), 300
        layer.cpu_linear = lambda rows, *_: rows @ weight.t()
        layer.w13_weight = Swizzled(Swizzled(torch.tensor(experts)))
        layer.quant_method = SimpleNamespace(w13_precision_config=Swizzled(torch.tensor(scales)))
        layer.prefetched = torch.nn.Parameter(torch.rand(3))
        stored = SimpleNamespace(_param=layer.prefetched, _cpu_storage=torch.tensor(on_host))
        layers = [SimpleNamespace(_param_offloaders={"prefetched": stored})]
        monkeypatch.setattr(offloader, "module_offloaders", layers)
        weights = package.worker.weights.WeightsHasher(engine_config("model", {}, {}))
        return weights.name(SimpleNamespace(get_model=lambda: layer), False)

    assert name() == name() is not None
    changed = [name(**{field: 1.0000002}) for field in ("packed", "experts", "scales", "on_host")]
    assert len({name(), *changed}) == 5


def in_an_int8_kernel(layer, weight):
    layer.register_parameter("weight", None)
    layer.input_size, layer.params_dtype = 300, torch.float32
    layer.scheme = SimpleNamespace(
        kernel=SimpleNamespace(dnnl_handler=torch.nn.Module()),
        apply_weights=lambda _, rows, __: (rows / 8).round().clamp(max=127) @ weight.t(),
    )


def in_a_zentorch_attribute(layer, weight):
    layer.quant_method, layer._zentorch_woq_packed = SimpleNamespace(), weight


def in_an_mla_backend(layer, weight):
    layer.impl, layer.kv_b_proj = SimpleNamespace(_w_uv_packed=weight), torch.nn.Module()
    emptied = layer.kv_b_proj
    emptied.weight, emptied.input_size = torch.nn.Parameter(torch.empty(0)), 300
    emptied.cpu_linear, emptied._cpu_skip_gemm_dispatch = torch.nn.functional.linear, True


def in_transformed_experts(layer, weight):
    layer.register_parameter("w13_weight", None)
    layer._transformed_l1_weights = weight, torch.ones(3)


def in_an_opaque_object(layer, weight):
    layer.weight, layer.weight_scale = torch.nn.Parameter(torch.empty(0)), torch.ones(3)
    layer.quant_method, layer.packed_weight = SimpleNamespace(), SimpleNamespace(handle=weight)


def name_when_kept(keep, last):
    layer, weight = torch.nn.Module(), torch.ones(3, 300)
    weight[2, 299] = last
    keep(layer, weight)
    weights = package.worker.weights.WeightsHasher(engine_config("model", {}, {}))
    return weights.name(SimpleNamespace(get_model=lambda: layer), False)


@pytest.mark.parametrize(
    "keep", [in_an_int8_kernel, in_a_zentorch_attribute, in_an_mla_backend, in_transformed_experts]
)
def test_weights_that_a_kernel_has_taken_count(keep):
    assert name_when_kept(keep, 1) == name_when_kept(keep, 1) != name_when_kept(keep, 2)


def test_weights_that_can_t_be_found_have_no_name():
    assert name_when_kept(in_an_opaque_object, 1) is None


def test_an_adapter_is_known_by_its_content(start, tmp_path):
    engine = start()
    engine.run(PROMPT, 1)
    assert engine.run(PROMPT, 1, lora=adapter(tmp_path / "a", 1, "one")).promised == 0
    assert start().run(PROMPT, 1, lora=adapter(tmp_path / "a", 1, "two")).promised == 0
    assert start().run(PROMPT, 1, lora=adapter(tmp_path / "b", 7, "one")).promised == 592


def test_an_adapter_that_is_rewritten_counts_as_what_the_workers_have(start, tmp_path):
    engine, other = start(tensor=2), start(tensor=2)
    one, two = adapter(tmp_path / "1", 1, "one"), adapter(tmp_path / "2", 2, "two")
    live = adapter(tmp_path / "live", 9, "one")
    engine.executor.collective_rpc("add_lora", args=(live,))
    adapter(tmp_path / "live", 9, "two")
    assert engine.run(PROMPT, 1, lora=live).promised == 0
    assert [other.run(PROMPT, 1, lora=lora).promised for lora in (one, two)] == [592, 0]
    # These two evict it, so vLLM reads the new files.
    assert [engine.run(OTHER, 1, lora=lora).promised for lora in (one, two)] == [0, 0]
    assert engine.run(OTHER, 1, lora=live).promised == 592
    in_place = adapter(tmp_path / "live", 9, "three", load_inplace=True)
    assert [engine.run(PROMPT, 1, lora=lora).promised for lora in (in_place, live)] == [0, 592]


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_requests_that_arrive_together_with_and_without_load_inplace(start, tmp_path, order):
    engine = start()
    engine.run(PROMPT, 1, lora=adapter(tmp_path, 1, "one"))
    requests = {
        in_place: engine.add(
            PROMPT if in_place else OTHER,
            1,
            lora=adapter(tmp_path, 1, "two", load_inplace=in_place),
            may_mix=not in_place,
        )
        for in_place in order
    }
    engine.drain()
    assert requests[True].promised == 0
    assert engine.run(PROMPT, 1, lora=adapter(tmp_path, 1)).promised == 592
    engine.run(OTHER, 1, lora=adapter(tmp_path, 1))


@pytest.mark.parametrize("outputs", [1, 50])
def test_an_adapter_that_changes_in_the_pass_that_saves_stores_nothing(start, tmp_path, outputs):
    engine = start()
    engine.add(PROMPT, outputs, lora=adapter(tmp_path, 1, "one"))
    forward = engine.ranks[0].forward
    engine.ranks[0].forward = lambda *it: (adapter(tmp_path, 1, "two"), forward(*it))
    engine.drain()
    assert start().run(PROMPT, 1, lora=adapter(tmp_path, 1, "one")).promised == 0


def test_an_evicted_adapter_s_files_are_read_for_its_name_only_once(start, tmp_path, monkeypatch):
    monkeypatch.setattr(package.worker.adapters, "_SETTLED_SECONDS", -60)
    engine = start()
    loras = [adapter(tmp_path / str(number), number, str(number)) for number in (1, 2, 3)]
    hits = [engine.run(PROMPT, 1, lora=lora).promised for lora in loras * 3]
    assert hits == [0] * 3 + [592] * 6
    assert engine.ranks[0].model_runner.lora_manager.reads == len(hits) + len(loras)


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_calls_stores_kv_under_other_weights(start, tmp_path, seed):
    chance = random.Random(seed)
    engine, versions = start(caching=seed > 0, budget=150, blocks=200), ("first", "second")
    prompts = [PROMPT[:100] + tokens_for(number, 200) for number in range(12)]
    adapter(tmp_path, 1, "one")

    def ask():
        lora = adapter(tmp_path, 1, load_inplace=chance.random() < 0.2)
        lora = chance.choice([None, lora])
        engine.add(chance.choice(prompts), chance.choice([1, 20]), lora=lora, may_mix=True)

    actions = {
        ask: 6,
        engine.step: 60,
        engine.await_saves: 6,
        lambda: engine.update(chance.choice(versions)): 1,
        lambda: adapter(tmp_path, 1, chance.choice(["one", "two"])): 1,
        lambda: engine.reset_prefix_cache(chance.random() < 0.7): 2,
        lambda: while_asleep(engine, chance.choice(versions)): 0.3,
    }
    for action in chance.choices(list(actions), list(actions.values()), k=1000):
        action()
    engine.drain()
    hits = 0
    for weights, content in itertools.product(versions, (None, "one", "two")):
        fresh, lora = start(weights=weights), content and adapter(tmp_path, 1, content)
        requests = [fresh.add(prompt, 1, lora=lora) for prompt in prompts]
        fresh.drain()
        hits += sum(bool(request.promised) for request in requests)
    assert hits
