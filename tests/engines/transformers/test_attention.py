"""Sliding windows and MLA give the logits of transformers' own cache, bit for bit."""

import pytest

from kvtier.engines.transformers import SessionModel
from tests.engines.transformers.live import Beside
from tests.engines.transformers.models import edit, extend, ids, tiny
from tests.engines.transformers.untimed import untimed

WINDOW = {"sliding_window": 8, "head_dim": 8}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
MLA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "first_k_dense_replace": 2,
}
MODELS = {
    "mistral": WINDOW,
    "gemma2": MIXED,
    "gemma3_text": MIXED,
    "gpt_oss": MIXED | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {"attention_chunk_size": 8, "head_dim": 8, "intermediate_size_mlp": 32},
    "deepseek_v2": MLA,
    "deepseek_v3": MLA,
}


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, "float32") for kind in MODELS), ("gemma2", "bfloat16"), ("deepseek_v3", "bfloat16")],
)
@untimed()
def test_past_the_window_after_an_edit_and_from_disk(daemon, session, kind, dtype):
    model = tiny(kind, dtype=dtype, **MODELS[kind])
    with daemon.client() as client:
        chat = SessionModel(model, client, salt=session, timeout=60)
        beside = Beside(session)
        inside = beside.turn(chat, model, ids(3), 0)
        # Past the window, and past the first chunk.
        second = beside.turn(chat, model, extend(inside, 260), 5)
        third = beside.turn(chat, model, extend(second, 20), 268)
        assert chat.restored.by_tier == {"host": 268}

        # The window that ends at the edit has long slid out of the live cache.
        kept = 288 if kind.startswith("deepseek") else beside.ends[-5]
        fourth = beside.turn(chat, model, edit(third, 288), kept)

        daemon.move(session, "disk")
        beside.turn(chat, model, extend(fourth, 4), 295)
        assert chat.restored.by_tier == {"disk": 295}
