"""Whatever changes the KV gives a miss, and nothing else does."""

import pytest

import kvtier
from tests.engines.vllm import stubs
from tests.engines.vllm.configs import drafts, full, layer_spec
from tests.support.kv import tokens_for

PROMPT = tokens_for(1, 600)

CHANGES = {
    "model_config.dtype": "torch.float16",
    "model_config.quantization": "fp8",
    "model_config.multimodal_config.mm_processor_kwargs": {"crop": True},
    "model_config.multimodal_config.video_pruning_method": "other",
    "cache_config.cache_dtype": "fp8",
    "attention_config.indexer_kv_dtype": "nvfp4",
    "speculative_config": drafts("draft_model"),
    "backend": "FLASHINFER",
    "hf": {"rope_theta": 1e6},
}


def test_each_setting_of_the_engine_is_in_the_key(start, monkeypatch):
    start().run(PROMPT, 1)
    for path, value in CHANGES.items():
        assert start(changes={path: value}).run(PROMPT, 1).promised == 0, path
    assert start({"revision": "v2"}).run(PROMPT, 1).promised == 0
    assert start(specs=[full(block_size=32)]).run(PROMPT, 1).promised == 0
    assert start(weights="second").run(PROMPT, 1).promised == 0
    with monkeypatch.context() as patch:
        patch.setattr(stubs.envs, "VLLM_BATCH_INVARIANT", True)
        assert start().run(PROMPT, 1).promised == 0
    unrelated = {
        "hf": {"transformers_version": "5.2", "rope_theta": 1e4, "_name_or_path": "/elsewhere"},
        "model_config.max_model_len": 4096,
        "model_config.model": "org/mirror",
        "speculative_config": drafts("ngram"),
        "lora_config": None,
    }
    assert start(blocks=99, changes=unrelated).run(PROMPT, 1).promised == 592


def test_two_copies_of_a_folder_share(start, session, daemon, tmp_path):
    def serve(folder, **options):
        fields = ("model", "tokenizer", "served_model_name")
        changes = {f"model_config.{field}": str(tmp_path / folder) for field in fields}
        return start(changes=changes, **options)

    first = serve("a").run(PROMPT, 1, session)
    by_path = daemon.cache(kvtier.ModelSpec(str(tmp_path / "a"), 1, 1, 1, "uint8"))
    assert by_path.history(session) == first.all_token_ids
    with by_path.admit(session, tokens=10, timeout=0):
        assert serve("b").run(PROMPT, 1, session).promised == 592
    assert serve("a", weights="second").run(PROMPT, 1, session).promised == 0


@pytest.mark.parametrize("named", [False, True])
def test_the_salt_and_the_images_are_in_the_key(start, session, named):
    engine = start()
    cases = [
        ({}, 0),
        ({"cache_salt": "a"}, 0),
        ({"cache_salt": "b"}, 0),
        ({"images": [(0, 50, "a")]}, 0),
        ({"images": [(0, 50, "a")], "cache_salt": "a"}, 0),
        ({"images": [(0, 50, "b")], "cache_salt": "a"}, 0),
        ({"images": [(0, 50, "b"), (300, 90, "c" * 500)], "cache_salt": "a"}, 288),
        ({"images": [(0, 50, "b"), (300, 90, "c" * 500), (320, 9, "d")], "cache_salt": "a"}, 288),
    ]
    for fields, shared in cases:
        name = session if named else None
        assert engine.run(PROMPT, 1, name, **fields).promised == shared
        assert engine.run(PROMPT, 1, name, **fields).promised == 592


def test_inputs_that_nothing_identifies_are_not_cached(start):
    engine = start(changes={"model_config.multimodal_config.mm_processor_cache_gb": 0})
    for fields in (
        {"prompt_embeds": object()},
        {"resumable": True},
        {"images": [(0, 50, "request-0-image-0")]},
    ):
        assert [engine.run(PROMPT, 1, **fields).promised for _ in "12"] == [0, 0]
    assert engine.run(PROMPT, 1).promised == 0
    assert engine.run(PROMPT, 1, skip_reading_prefix_cache=True).promised == 0
    assert engine.run(PROMPT, 1).promised == 592


@pytest.mark.parametrize("name", [7, "", "x" * 1025, ["a"], "\ud800"], ids=list("12345"))
def test_a_bad_session_id_is_named_in_the_answer(start, name):
    engine = start()
    assert "session_id in kv_transfer_params" in engine.run(PROMPT, 1, name).answer["kvtier_error"]
    assert engine.run(PROMPT, 1, kv_transfer_params="nonsense").promised == 592


REFUSED = {
    r"org/model, which has a kind .* \(RSWASpec\)": {"specs": [layer_spec("RSWASpec")]},
    "depends on later tokens": {"specs": [full(non_causal=True)]},
    "use_non_causal": {"changes": {"attention_config.use_non_causal": True}},
    "does not hand to a prefix cache": {"specs": [full(prefix_cacheable=False)]},
    "'adress'; kvtier knows address": {"settings": {"adress": "x"}},
    "timeout": {"settings": {"timeout": "soon"}},
}


def test_what_would_be_wrong_is_refused_at_start(start):
    for message, options in REFUSED.items():
        with pytest.raises(kvtier.InvalidArgument, match=message):
            start(**options)
