import pytest
import torch
from transformers import AutoConfig, DynamicCache, GenerationConfig, T5ForConditionalGeneration

import kvtier
from kvtier.engines.transformers import SessionModel
from tests.engines.transformers.models import SIZES, VOCABULARY, ids, tiny

PROMPT = ids(6)


@pytest.mark.parametrize(
    ("named", "options"),
    [
        ("batch", {"input_ids": PROMPT.repeat(2, 1)}),
        ("input_ids", {"input_ids": PROMPT[0]}),
        ("input_ids", {"input_ids": PROMPT[:, :0]}),
        ("input_ids", {"input_ids": PROMPT.tolist()}),
        ("input_ids", {"input_ids": PROMPT.float()}),
        ("input_ids", {"input_ids": PROMPT + VOCABULARY}),
        ("attention_mask", {"attention_mask": torch.tensor([[1, 1, 1, 1, 1, 0]])}),
        ("attention_mask", {"attention_mask": torch.tensor([[1, 0, 1, 1, 1, 1]])}),
        ("attention_mask", {"attention_mask": torch.zeros(1, 6)}),
        ("attention_mask", {"attention_mask": torch.ones(1, 4)}),
        ("pad token", {"pad_token_id": int(PROMPT[0, 2]), "eos_token_id": 0}),
        ("beam search", {"num_beams": 2, "num_beam_groups": 2}),
        ("beam search", {"generation_config": GenerationConfig(force_words_ids=[[3]])}),
        ("assistant_model", {"assistant_model": object()}),
        ("assisted decoding", {"prompt_lookup_num_tokens": 3}),
        ("inputs_embeds", {"input_ids": None, "inputs_embeds": torch.zeros(1, 6, 32)}),
        ("pixel_values", {"pixel_values": torch.zeros(1, 3, 4, 4)}),
        ("position_ids", {"position_ids": torch.arange(5, 11)[None]}),
        ("token_type_ids", {"token_type_ids": torch.ones_like(PROMPT)}),
        ("cache", {"cache": DynamicCache()}),
        ("past_key_values", {"past_key_values": DynamicCache()}),
        ("cache_implementation", {"cache_implementation": "static"}),
        ("use_cache", {"use_cache": False}),
        ("custom_generate", {"custom_generate": print}),
        ("adapter_names", {"adapter_names": ["other"]}),
        ("token_healing", {"token_healing": True}),
        ("output_hidden_states", {"output_hidden_states": True}),
    ],
)
def test_a_call_is_refused_by_name_and_stores_nothing(wrap, session, named, options):
    chat = wrap(tiny())
    with pytest.raises(kvtier.InvalidArgument, match=named):
        chat.generate(session, **{"input_ids": PROMPT} | options)
    with pytest.raises(kvtier.SessionNotFound):
        chat.cache.history(session)


def test_the_models_own_generation_config_counts(wrap, session):
    model = tiny()
    model.generation_config.guidance_scale = 2
    chat = wrap(model)
    with pytest.raises(kvtier.InvalidArgument, match="pass guidance_scale=1"):
        chat.generate(session, PROMPT)
    assert chat.generate(session, PROMPT, guidance_scale=1, max_new_tokens=1).shape == (1, 7)


def t5():
    config = AutoConfig.for_model("t5", vocab_size=32, d_model=8, d_ff=8, num_layers=1)
    return T5ForConditionalGeneration(config).eval()


def speaking():
    """Its config is its text config too, so only its outputs give it away."""
    from transformers import MoshiConfig, MoshiForConditionalGeneration

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    codec = {"num_filters": 2, "num_key_value_heads": 1, "upsample_groups": 8, "codebook_size": 8}
    config = MoshiConfig(
        **SIZES,
        ffn_dim=8,
        num_codebooks=1,
        audio_vocab_size=8,
        audio_encoder_config=sizes | codec,
        depth_decoder_config=sizes | {"ffn_dim": 8},
    )
    return MoshiForConditionalGeneration(config).eval()


@pytest.mark.parametrize(
    ("named", "make"),
    [
        ("encoder-decoder", t5),
        ("MoshiForConditionalGeneration generates more than text", speaking),
        ("MoshiForCausalLM has a window", lambda: tiny("moshi", ffn_dim=8)),
        ("LlamaForCausalLM has a window", lambda: tiny(sliding_window=8)),
        ("bidirectional", lambda: tiny(is_causal=False)),
        ("training mode", lambda: tiny().train()),
        ("model must be", lambda: "org/model"),
    ],
)
def test_a_model_is_refused_by_name(wrap, named, make):
    with pytest.raises(kvtier.InvalidArgument, match=named):
        wrap(make())


def test_bad_arguments_are_named(wrap, daemon):
    for name, value in [("timeout", 0), ("revision", 7), ("salt", 7), ("tokenizer", object())]:
        with pytest.raises(kvtier.InvalidArgument, match=name):
            wrap(tiny(), **{name: value})
    with pytest.raises(kvtier.InvalidArgument, match="client"):
        SessionModel(tiny(), daemon.address)
    with pytest.raises(kvtier.InvalidArgument, match="session id"):
        wrap(tiny()).generate(42, PROMPT)
