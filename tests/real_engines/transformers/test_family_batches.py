"""Padded batches on other kinds of cache than those of the quick tests."""

import pytest
import torch
import transformers

from kvtier.engines.transformers import SessionModel
from tests.engines.transformers.architectures import build
from tests.engines.transformers.batches import three_turns

KINDS = """gpt2 bloom gemma2 gpt_oss deepseek_v3 deepseek_v32 qwen3_next nemotron_h granitemoehybrid
    jamba falcon_h1 minimax mamba2"""


@pytest.mark.parametrize("kind", KINDS.split())
def test_each_row_equals_the_row_alone(daemon, session, kind):
    if kind == "mamba2" and transformers.__version__.startswith("5.19."):
        pytest.skip("Mamba-2 is refused under this release")
    torch.set_num_threads(1)
    with daemon.client() as client:
        three_turns(lambda model: SessionModel(model, client, timeout=60), session, build(kind))
