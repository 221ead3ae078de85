"""Tiny random models in folders, and prompts for them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.kv import tokens_for

TINY = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    # Large enough that the logits depend on every token of the context.
    "initializer_range": 0.2,
}


def ids(seed, count):
    return [3 + token % 250 for token in tokens_for(seed, count)]


def tiny(folder, kind, seed=0, **settings):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **TINY | settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
