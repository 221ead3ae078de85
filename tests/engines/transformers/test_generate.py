import pytest
import torch
from transformers import DynamicCache, GenerationConfig

import kvtier
from kvtier.engines.transformers.geometry import measure
from kvtier.engines.transformers.inputs.feed import TextFeed
from kvtier.engines.transformers.turn_cache import TurnCache
from tests.engines.transformers.models import CACHE, WITH_LOGITS, extend, ids, tiny, turn

ARCHITECTURES = {
    "grouped queries": ("llama", {}),
    "eager attention": ("llama", {"attn_implementation": "eager"}),
    "learned positions": ("gpt2", {}),
    "alibi": ("bloom", {}),
    "sliding window": ("mistral", {"sliding_window": 8}),
    "sliding and full layers": ("gemma2", {"sliding_window": 8, "head_dim": 8}),
    "chunked attention": (
        "llama4_text",
        {"attention_chunk_size": 8, "head_dim": 8, "intermediate_size_mlp": 32},
    ),
    "MLA": (
        "deepseek_v3",
        {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4},
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_turns_and_edits_equal_plain_generate(wrap, session, name):
    kind, settings = ARCHITECTURES[name]
    model = tiny(kind, **settings)
    chat = wrap(model)
    assert chat.restored is None
    first = turn(chat, model, session, ids(20))
    assert (chat.restored.loaded, chat.restored.recomputed) == (0, 19)

    second = turn(chat, model, session, extend(first, 10))
    assert (chat.restored.by_tier, chat.restored.recomputed) == ({"host": 23}, 10)
    assert chat.cache.history(session) == second[0].tolist()

    edited = turn(chat, model, session, extend(second[:, :13], 5))
    assert (chat.restored.loaded, chat.restored.recomputed) == (13, 4)
    assert chat.cache.history(session) == edited[0].tolist()


@pytest.mark.parametrize("at", [0, 1, 255, 256, 257, 519])
def test_an_edit_reuses_the_prefix_to_the_token(wrap, session, at):
    model = tiny()
    chat = wrap(model)
    edited = turn(chat, model, session, ids(520)).clone()
    edited[0, at] = 0
    turn(chat, model, session, edited)
    assert chat.restored.loaded == at


@pytest.mark.parametrize("length", [1, 2, 257])
def test_the_same_prompt_again_computes_only_its_last_token(wrap, session, length):
    model = tiny()
    chat = wrap(model)
    turn(chat, model, session, ids(length))
    turn(chat, model, session, ids(length))
    assert (chat.restored.loaded, chat.restored.recomputed) == (length - 1, 0)


def test_a_reply_that_outgrows_its_room_is_saved_whole(wrap, session):
    model = tiny()
    chat = wrap(model)
    long = chat.generate(session, ids(5), max_new_tokens=270)
    turn(chat, model, session, extend(long, 3))
    assert chat.restored.loaded == 274


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "repetition_penalty": 1.3},
        {"attention_mask": torch.ones(1, 30, dtype=torch.long)},
        {"attention_mask": torch.ones(1, 30, dtype=torch.long), "pad_token_id": int(ids(30)[0, 3])},
        {"prefill_chunk_size": 4},
        {"generation_config": GenerationConfig(do_sample=True)},
        {"num_beams": 1, "use_cache": True, "position_ids": None, "past_key_values": None},
    ],
    ids=lambda options: "-".join(options),
)
def test_usual_options(wrap, session, options):
    model = tiny()
    chat = wrap(model)
    chat.generate(session, ids(30)[:, :12], max_new_tokens=1)
    turn(chat, model, session, ids(30), **options)
    assert chat.restored.loaded == 12


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_are_the_same_from_stored_kv(wrap, session, dtype):
    chat = wrap(tiny().to(dtype))
    computed, loaded = (chat.generate(session, ids(30), **WITH_LOGITS).logits for _ in range(2))
    assert chat.restored.loaded == 29
    assert torch.equal(torch.cat(computed), torch.cat(loaded))


def test_no_session_id_shares_whole_chunks(wrap):
    model = tiny()
    chat = wrap(model)
    first = turn(chat, model, None, ids(300))
    with torch.inference_mode():
        turn(chat, model, None, extend(first[:, :280], 5))
    assert chat.restored.loaded == 272


def test_a_session_moves_to_a_model_with_another_tokenizer(wrap, session):
    wrap(tiny(), tokenizer="old").generate(session, ids(20), max_new_tokens=1)
    model = tiny(seed=1)
    chat = wrap(model, tokenizer="new")
    output = turn(chat, model, session, ids(25))
    assert chat.restored.loaded == 0
    assert chat.cache.history(session) == output[0].tolist()


def test_the_cache_in_the_output_is_an_ordinary_one(wrap, session):
    model = tiny("gemma2", sliding_window=8, head_dim=8)
    outputs = [
        wrap(model).generate(session, ids(20), max_new_tokens=3, **WITH_LOGITS),
        model.generate(ids(20), max_new_tokens=3, **WITH_LOGITS),
    ]
    assert type(outputs[0][CACHE]) is DynamicCache
    assert len({tuple(map(type, output[CACHE].layers)) for output in outputs}) == 1
    ours, plain = (model(out.sequences[:, -1:], **{CACHE: out[CACHE]}).logits for out in outputs)
    torch.testing.assert_close(ours, plain, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("mistral", {"sliding_window": 8})])
def test_prefill_keeps_to_its_range(kind, settings):
    model, prompt = tiny(kind, **settings), ids(40)
    geometry = measure(model)
    whole, steps = (TurnCache(geometry, TextFeed(model, prompt), 40, None) for _ in range(2))
    whole.recompute(40)
    steps.recompute(0)
    expected, into = (
        [side for run in one.live.destinations(40, is_long=False) for side in run]
        for one in (whole, steps)
    )
    for tensor in into:
        tensor.fill_(torch.nan)
    logits = []
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output.shape[1]))

    # Tokens 10..20 are loaded, and those after each range have yet to be.
    for start, end in [(0, 1), (1, 10), (20, 33)]:
        for tensor, source in zip(into, expected, strict=True):
            tensor[:, :, 10:start] = source[:, :, 10:start]
        before = [tensor[:, :, :start].clone() for tensor in into]
        steps.prefill_part(start, end)
        for tensor, source, earlier in zip(into, expected, before, strict=True):
            assert torch.equal(tensor[:, :, :start], earlier)
            torch.testing.assert_close(tensor[:, :, :end], source[:, :, :end], atol=1e-4, rtol=0)
            assert tensor[:, :, end:].isnan().all()
    assert logits == [1, 1, 1]


@pytest.mark.parametrize(
    ("rope", "positions"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, 32),
        (
            {
                "rope_type": "longrope",
                "factor": 2.0,
                "short_factor": [1.0] * 4,
                "long_factor": [2.0] * 4,
                "original_max_position_embeddings": 32,
            },
            64,
        ),
    ],
    ids=["dynamic", "longrope"],
)
def test_dynamic_rope_works_until_it_would_rescale(wrap, session, rope, positions):
    model = tiny(rope_parameters=rope, max_position_embeddings=positions)
    chat = wrap(model)
    first = turn(chat, model, session, ids(20))
    model.generate(ids(60), max_new_tokens=1)
    second = turn(chat, model, session, extend(first, 4))
    assert (second.shape[1], chat.restored.loaded) == (32, 23)
    with pytest.raises(kvtier.InvalidArgument, match=r"32 tokens.*dynamic rope"):
        chat.generate(session, second[:, :29], max_new_tokens=4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_delete_during_a_turn_outlasts_it(wrap, session):
    model = tiny()
    chat = wrap(model)
    prompt = turn(chat, model, session, ids(300))

    def delete(_, scores):
        assert chat.cache.delete(session)
        return scores

    output = chat.generate(session, prompt, max_new_tokens=1, logits_processor=[delete])
    assert output.tolist() == model.generate(prompt, max_new_tokens=1).tolist()
    with pytest.raises(kvtier.SessionNotFound):
        chat.cache.history(session)
    assert chat.cache.lookup(prompt[0]) == 0
    # A turn that begins after the delete starts the session again.
    output = turn(chat, model, session, ids(20))
    assert chat.cache.history(session) == output[0].tolist()


def test_autocast_has_kv_of_its_own(wrap, session):
    model = tiny()
    chat = wrap(model)
    turn(chat, model, session, ids(30))
    with torch.autocast("cpu"):
        computed = chat.generate(session, ids(30), max_new_tokens=2, **WITH_LOGITS).logits
        assert chat.restored.loaded == 0
        loaded = chat.generate(session, ids(30), max_new_tokens=2, **WITH_LOGITS).logits
        assert chat.restored.loaded == 29
        plain = model.generate(ids(30), max_new_tokens=1, **WITH_LOGITS).logits
    assert torch.equal(torch.cat(computed), torch.cat(loaded))
    torch.testing.assert_close(loaded[0], plain[0], atol=0.1, rtol=0)


@pytest.mark.parametrize("tokens", [20, 300])
def test_prefetch_and_drop_find_short_and_long_conversations(wrap, session, tokens):
    chat = wrap(tiny("mistral", sliding_window=8))
    assert chat.eval() is chat
    chat.generate(session, ids(tokens), max_new_tokens=1)
    assert chat.prefetch(session) == tokens
    assert chat.drop(session)
    assert chat.prefetch(session) == 0
