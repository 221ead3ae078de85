import secrets

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import kvtier
from tests.engines.transformers import vision
from tests.engines.transformers.models import ids, tiny, turn


def edited():
    model = tiny()
    model.model.embed_tokens.weight.data[77, 5] += 1
    return model


def lora(seed, **settings):
    model = tiny()
    torch.manual_seed(seed)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).eval()


def test_whatever_changes_kv_changes_the_spec(wrap):
    models = [
        tiny(),
        tiny(seed=1),
        edited(),
        tiny().to(torch.float16),
        tiny().to(torch.bfloat16),
        tiny(rope_parameters={"rope_type": "default", "rope_theta": 500.0}),
        tiny(rope_parameters={"rope_type": "linear", "factor": 2.0}),
        tiny(quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True}),
        tiny(attn_implementation="eager"),
        lora(1),
        lora(2),
        lora(1, lora_alpha=32),
    ]
    specs = [wrap(model).cache.spec for model in models]
    specs += [wrap(tiny(), **{field: "x"}).cache.spec for field in ("revision", "salt")]
    assert len(set(specs)) == len(specs)
    assert wrap(tiny()).cache.spec == specs[0]
    assert wrap(lora(1)).cache.spec == specs[9]


def test_what_does_not_change_kv_does_not_change_the_spec(wrap):
    def spec(**settings):
        return wrap(tiny(**settings)).cache.spec

    assert spec() == spec(max_position_embeddings=77, attention_dropout=0.1, use_cache=False)
    # Without a factor of its own, YaRN takes it from that length.
    yarn = {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 64}
    assert len({spec(rope_parameters={**yarn}, max_position_embeddings=n) for n in (128, 256)}) == 2


def test_a_revision_hides_no_difference(wrap):
    models = [tiny(), tiny(seed=1), tiny(rms_norm_eps=0.1), lora(1), lora(2)]
    assert len({wrap(model, revision="v1").cache.spec for model in models}) == len(models)


def test_folders_share_by_what_is_in_them(wrap, session, tmp_path):
    for folder, made, loaded in [
        ("a", tiny(), 0),
        ("b", tiny(), 19),
        ("a", tiny(), 19),
        ("a", tiny(seed=1), 0),
        ("b", edited(), 0),
    ]:
        made.save_pretrained(tmp_path / folder)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        chat = wrap(model)
        turn(chat, model, session, ids(20))
        assert (chat.cache.spec.name, chat.restored.loaded) == ("llama-2x32", loaded)
        # Stored histories name their vocabulary by the folder.
        assert chat.cache.spec.tokenizer == str(tmp_path / folder)


def write_through_data(model):
    model.model.layers[0].self_attn.k_proj.weight.data[3, 5] += 1


def write_through_numpy(model):
    model.model.layers[0].mlp.up_proj.weight.detach().numpy()[:] *= -1


def step(model):
    model(ids(9), labels=ids(9)).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def rescale_rope(model):
    model.model.rotary_emb.inv_freq.data /= 2


def load_others(model):
    model.load_state_dict(tiny(seed=1).state_dict())


def rewrite_adapter(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= 2


def replace_adapter(model):
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(lora(2)))


def merge_rewritten_adapter(model):
    rewrite_adapter(model)
    model.merge_adapter()


@pytest.mark.parametrize("revision", ["", "v1"])
@pytest.mark.parametrize(
    ("make", "change"),
    [(tiny, c) for c in (write_through_data, write_through_numpy, step, rescale_rope, load_others)]
    + [(lambda: lora(1), c) for c in (rewrite_adapter, replace_adapter, merge_rewritten_adapter)],
)
def test_changed_weights_miss_poison_nobody_and_share_again(wrap, session, make, change, revision):
    def loaded(chat, model, seed=0):
        turn(chat, model, None, ids(260, seed), max_new_tokens=1)
        return chat.restored.loaded

    first, second = make(), make()
    ours, theirs = (wrap(model, revision=revision) for model in (first, second))
    assert loaded(ours, first) == 0
    change(first)
    assert [loaded(ours, first), loaded(ours, first, seed=1)] == [0, 0]
    assert [loaded(theirs, second), loaded(theirs, second, seed=1)] == [259, 0]
    change(second)
    assert loaded(theirs, second) == 259


def test_weights_that_change_during_a_turn_store_its_history_alone(wrap, session):
    model, other = tiny(), tiny()
    chat = wrap(model)

    def update(_, scores):
        load_others(model)
        return scores

    output = chat.generate(session, ids(20), max_new_tokens=9, logits_processor=[update])
    assert chat.cache.history(session) == output[0].tolist()
    for each in (other, model):
        chat = wrap(each)
        turn(chat, each, session, output)
        assert chat.restored.loaded == 0


def test_an_adapter_that_is_not_in_use_costs_no_kv(wrap, session):
    model = lora(1)
    chat = wrap(model)
    turn(chat, model, session, ids(20))
    model.add_adapter("other", peft.LoraConfig(init_lora_weights=False))
    turn(chat, model.eval(), session, ids(20))
    assert chat.restored.loaded == 19


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_caching_resumes_after_an_invalidate(wrap, session, daemon):
    model = tiny(name_or_path=f"org/{secrets.token_hex(8)}")
    chat = wrap(model)
    for _ in range(2):
        for loaded in (0, 19):
            turn(chat, model, session, ids(20))
            assert chat.restored.loaded == loaded
        assert daemon.invalidate(model.config.name_or_path)["chunks"] == 1


class Opaque(torch.Tensor):
    """As some quantisers' tensors, it does not say where its data is."""

    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,))

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        return cls()


def test_weights_that_cannot_be_read_need_a_revision_and_stay_invalidated(wrap, session, daemon):
    model = tiny(name_or_path=f"org/{secrets.token_hex(8)}")
    model.model.packed = torch.nn.Parameter(Opaque())
    with pytest.raises(kvtier.InvalidArgument, match=r"model\.packed.*revision="):
        wrap(model)
    chat = wrap(model, revision="v1")
    for loaded in (0, 19):
        turn(chat, model, session, ids(20))
        assert chat.restored.loaded == loaded
    daemon.invalidate(model.config.name_or_path)
    with pytest.warns(RuntimeWarning, match="invalidated"):
        for _ in range(2):
            turn(chat, model, session, ids(20))
    assert chat.restored.loaded == 0
    torch.autograd.graph.increment_version(model.model.packed)
    with pytest.raises(kvtier.InvalidArgument, match="revision="):
        chat.generate(session, ids(20))


def test_kv_follows_the_active_adapter(wrap, session):
    model = lora(1)
    model.add_adapter("other", peft.LoraConfig(init_lora_weights=False))
    chat = wrap(model.eval())

    def loaded(suffix):
        turn(chat, model, session + suffix, ids(300))
        return chat.restored.loaded

    assert [loaded("a"), loaded("a")] == [0, 299]
    with model.disable_adapter():
        assert loaded("b") == 0
    model.set_adapter("other")
    assert loaded("c") == 0
    model.set_adapter("default")
    assert loaded("a") == 299


def test_an_adapter_that_adds_tokens_is_refused(wrap):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(kvtier.InvalidArgument, match="PROMPT_TUNING"):
        wrap(peft.get_peft_model(tiny(), config).eval())


@pytest.mark.parametrize("revision", ["", "v1"])
def test_offloaded_weights_are_read_too(wrap, session, tmp_path, revision):
    places = {f"model.{part}": "cpu" for part in ("embed_tokens", "norm", "rotary_emb")}
    changed = tiny()
    write_through_data(changed)
    for number, (made, loaded) in enumerate([(tiny(), 0), (tiny(), 19), (changed, 0)]):
        made.save_pretrained(tmp_path / f"model{number}")
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path / f"model{number}",
            device_map=places | {"model.layers": "disk", "lm_head": "cpu"},
            offload_folder=tmp_path / f"offload{number}",
        )
        chat = wrap(model, revision=revision)
        turn(chat, model, session, ids(20))
        assert chat.restored.loaded == loaded


def test_an_adapters_dropout_must_be_off(wrap):
    model = lora(1, lora_dropout=0.01)
    chat = wrap(model)
    model.get_base_model().model.layers[0].self_attn.q_proj.lora_dropout.train()
    with pytest.raises(kvtier.InvalidArgument, match="training mode"):
        chat.generate(None, ids(4))


def test_the_attention_of_a_models_text_part_is_in_the_spec(wrap):
    model = vision.build("llava")
    chat = wrap(model)
    before = chat.cache.spec
    model.set_attn_implementation({"text_config": "eager"})
    assert chat.cache.spec != before


def test_a_compiled_model_shares_the_kv_of_its_original(wrap, session):
    model = tiny()
    first = turn(wrap(model), model, session, ids(5))
    chat = wrap(torch.compile(model, backend="eager"))
    turn(chat, model, session, first)
    assert chat.restored.loaded == 8
