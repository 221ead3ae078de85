"""Images, video and audio. `make test-engines` sweeps every architecture that takes images."""

import pytest
import torch
from transformers import Qwen2AudioConfig, Qwen2AudioForConditionalGeneration

from kvtier.engines.transformers.inputs import architectures, items, media
from tests.engines.transformers import vision
from tests.engines.transformers.architectures import build
from tests.engines.transformers.models import SIZES, extend, ids, tiny, turn
from tests.engines.transformers.pictures import REPLY, Talk, assert_same
from tests.engines.transformers.vision import Picture, words

WIDE = Picture(2, is_wide=True)


def start(wrap, kind):
    talk = Talk(vision.build(kind))
    return talk, wrap(talk.model)


def test_only_new_pictures_are_encoded(wrap, session):
    talk, chat = start(wrap, "qwen3_vl")
    text = talk.turn(chat, session, words(6))
    first = talk.turn(chat, session, [*text, Picture(1), *words(3)])
    assert chat.restored.loaded == 8
    second = talk.turn(chat, session, [*first, WIDE, *words(3)])
    assert chat.restored.loaded == talk.length(first) - 1
    assert talk.encoded == talk.process.count(WIDE)

    # The model has seen other positions since, and the row is now padded.
    rows = [[*words(60), Picture(5), Picture(6), Picture(7), *words(1)], [*second, *words(2)]]
    talk.batch(wrap(talk.model), [None, session], rows)
    assert talk.encoded == 3 * talk.process.count(Picture(5))


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "llava"])
def test_another_picture_misses_from_its_place_on(wrap, session, kind):
    talk, chat = start(wrap, kind)
    head = [*words(5), Picture(1), *words(3)]
    talk.turn(chat, session, [*head, Picture(2), *words(3)])
    talk.turn(chat, session, [*head, Picture(3), *words(3)])
    assert chat.restored.loaded == talk.length([*head, vision.START])
    assert [at for at, _, _ in chat.cache.session(session).media] == [6, chat.restored.loaded]


def test_one_pixel_or_one_setting_makes_another_picture(wrap, session):
    talk, chat = start(wrap, "llava")
    inputs = talk.process([*words(5), Picture(1), *words(3)])
    touched = inputs["pixel_values"].clone()
    touched[0, -1, -1, -1] += 1e-3
    for change in ({"pixel_values": touched}, {"vision_feature_layer": -1}):
        chat.generate(session, **inputs, **REPLY)
        ours = chat.generate(session, **inputs | change, **REPLY)
        assert chat.restored.loaded == 6
        assert_same(ours, talk.model.generate(**inputs | change, **REPLY))


def test_a_hit_that_ends_inside_a_picture_goes_back_to_its_start(wrap, session):
    talk, chat = start(wrap, "qwen3_vl")
    prompt = [*words(252), WIDE, *words(3)]
    talk.turn(chat, "another " + session, prompt)
    # Others hit a session's whole chunks, and the picture lies across the end of the first.
    talk.turn(chat, None, prompt)
    assert chat.restored.loaded == 253


def test_short_steps_never_cut_a_picture(wrap, session):
    talk, chat = start(wrap, "gemma3")
    inputs = talk.process([*words(4), Picture(1), *words(3), Picture(2), *words(2)])
    ours = chat.generate(session, **inputs, prefill_chunk_size=3, **REPLY)
    assert_same(ours, talk.model.generate(**inputs, **REPLY))


def test_pictures_that_touch_are_told_apart(wrap, session):
    talk, chat = start(wrap, "llava")
    for seed in (2, 3):
        inputs = talk.process([*words(5), Picture(1), Picture(seed), *words(3)])
        kept = ~torch.isin(inputs["input_ids"][0], torch.tensor([vision.START, vision.END]))
        inputs |= {name: inputs[name][:, kept] for name in ("input_ids", "attention_mask")}
        assert_same(
            chat.generate(session, **inputs, **REPLY), talk.model.generate(**inputs, **REPLY)
        )
    assert chat.restored.loaded == 5 + 16


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen2_5_vl"])
def test_videos_beside_pictures(wrap, session, kind):
    talk, chat = start(wrap, kind)
    first = talk.turn(chat, session, [*words(4), Picture(1, is_video=True), Picture(2), *words(3)])
    video = Picture(3, is_wide=True, is_video=True)
    talk.turn(chat, session, [*first, video, *words(3)])
    assert chat.restored.loaded == talk.length(first) - 1
    assert talk.encoded == talk.process.count(video)


def test_audio(wrap, session):
    audio = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 8}
    config = Qwen2AudioConfig(
        text_config=SIZES | {"model_type": "qwen2"},
        audio_config=audio
        | {"num_mel_bins": 4, "max_source_positions": 8, "initializer_range": 0.5},
        audio_token_index=1,
    )
    torch.manual_seed(0)
    model = Qwen2AudioForConditionalGeneration(config).eval()
    chat, clips, tokens = wrap(model), torch.randn(3, 4, 16), []
    for chosen, loaded in [([0], 0), ([0, 1], 13), ([0, 2], 19)]:
        if loaded != 19:
            tokens += [*words(5), 1, 1, 1, 1, *words(2)]
        inputs = {
            "input_ids": torch.tensor([tokens]),
            "attention_mask": torch.ones(1, len(tokens), dtype=torch.long),
            "input_features": clips[chosen],
            "feature_attention_mask": torch.ones(len(chosen), 16, dtype=torch.long),
        }
        ours = chat.generate(session, **inputs, **REPLY)
        assert_same(ours, model.generate(**inputs, **REPLY))
        assert chat.restored.loaded == loaded
        if not loaded:
            tokens = ours.sequences[0].tolist()


def test_a_prompt_that_ends_in_a_picture_is_computed_whole(wrap, session):
    talk, chat = start(wrap, "llava")
    inputs = talk.process([*words(5), Picture(1)])
    inputs |= {name: inputs[name][:, :-1] for name in ("input_ids", "attention_mask")}
    for _ in range(2):
        ours = chat.generate(session, **inputs, **REPLY)
        assert_same(ours, talk.model.generate(**inputs, **REPLY))
        assert chat.restored.loaded == 0
    assert chat.cache.history(session) == ours.sequences[0].tolist()


def test_media_that_were_divided_wrongly_cost_only_the_reuse(wrap, session, monkeypatch, caplog):
    talk, chat = start(wrap, "mistral3")
    monkeypatch.setattr(items, "_shares", lambda _, count, tokens: [tokens // count] * count)
    inputs = talk.process([*words(5), Picture(1), *words(3), WIDE, *words(3)])
    ours = chat.generate(session, **inputs, prefill_chunk_size=None, **REPLY)
    assert_same(ours, talk.model.generate(**inputs, **REPLY))
    inputs = talk.process([*words(5), Picture(1), *words(3), WIDE._replace(seed=9), *words(3)])
    assert_same(chat.generate(session, **inputs, **REPLY), talk.model.generate(**inputs, **REPLY))
    assert "refused a part of the media" in caplog.text


def test_placeholders_that_do_not_fit_give_the_models_own_error(wrap, session):
    talk, chat = start(wrap, "llava")
    inputs = talk.process([*words(5), Picture(1), *words(3)])
    inputs["pixel_values"] = inputs["pixel_values"].repeat(2, 1, 1, 1)
    with pytest.raises(ValueError, match="do not match"):
        chat.generate(session, **inputs, **REPLY)


def test_a_text_models_token_types_are_in_the_key(wrap, session):
    model = tiny("gpt2")
    chat = wrap(model)
    types = torch.tensor([[0] * 6 + [1] * 12])
    first = turn(chat, model, session, ids(10), token_type_ids=types[:, :10])
    prompt = extend(first, 4)
    turn(chat, model, session, prompt, token_type_ids=types)
    assert chat.restored.loaded == 13
    turn(chat, model, session, prompt, token_type_ids=types.index_fill(1, torch.tensor(8), 0))
    assert chat.restored.loaded == 8
    turn(chat, model, session, prompt)
    assert chat.restored.loaded == 0


def test_types_that_make_a_prefix_bidirectional_reuse_nothing(wrap, session):
    model = build("hrm_text", num_layers_per_stack=1, H_cycles=1, L_cycles=1, num_hidden_layers=2)
    chat, prompt = wrap(model), ids(10)
    for value, loaded in [(1, 0), (1, 0), (0, 0), (0, 9)]:
        turn(chat, model, session, prompt, token_type_ids=torch.full_like(prompt, value))
        assert chat.restored.loaded == loaded


@pytest.mark.skipif("molmo2" not in vision.KINDS, reason="it needs a later transformers")
@pytest.mark.parametrize("is_subclass", [False, True])
def test_an_unknown_class_reuses_text_alone(wrap, session, monkeypatch, is_subclass):
    """Its images attend to each other, and nothing says so."""
    model = vision.build("molmo2")
    monkeypatch.setattr(media, "JOINT_MODELS", [])
    if is_subclass:
        model.__class__ = type("Own", (type(model),), {})
    else:
        monkeypatch.setattr(architectures, "CHECKED_MODELS", ())
    talk, chat = Talk(model), wrap(model)
    text = talk.turn(chat, session, words(6))
    talk.turn(chat, session, [*text, *words(2)])
    assert chat.restored.loaded == 8
    first = talk.turn(chat, session, [*text, Picture(1), *words(3)])
    talk.turn(chat, session, [*first, Picture(2), *words(3)])
    assert chat.restored.loaded == 0
