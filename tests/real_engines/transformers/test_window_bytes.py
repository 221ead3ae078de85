"""Gemma 3's and gpt-oss's windows on a narrow model. `pytest -s` prints the figures."""

import pytest
import torch

from kvtier.engines.transformers import SessionModel
from tests.engines.transformers.models import tiny
from tests.engines.transformers.window_bytes import converse, shares

TURN_TOKENS = 256
LENGTHS = [512, 4096, 8192, 16384, 32768]


@pytest.mark.parametrize(("window", "windowed_layers"), [(1024, 5), (128, 1)])
def test_no_length_takes_more_than_its_tokens(daemon, session, window, windowed_layers):
    torch.set_num_threads(1)
    layers = ["sliding_attention"] * windowed_layers + ["full_attention"]
    sizes = {"num_hidden_layers": len(layers), "head_dim": 8, "sliding_window": window}
    model = tiny("gemma3_text", layer_types=layers, **sizes)
    with daemon.client() as client:
        chat = SessionModel(model, client, timeout=60)
        for output in converse(chat, session, TURN_TOKENS, LENGTHS[-1] // TURN_TOKENS):
            stored, live = shares(daemon, session, output)
            assert stored <= 1
            if (tokens := output.sequences.shape[1]) in LENGTHS:
                print(f"{window=} {tokens=} {stored=:.0%} {live=:.0%}")
    assert max(stored, live) < 0.6
