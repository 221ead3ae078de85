"""Tiny random models, and a turn that is checked against plain `generate`."""

import inspect

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

VOCABULARY = 128
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    # Large enough that the logits depend on every token of the context.
    "initializer_range": 0.2,
}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
# What this release of transformers calls the cache, in arguments and outputs.
CACHE = (
    "cache"
    if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters
    else "past_key_values"
)


def tiny(kind="llama", seed=0, **settings):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | settings)).eval()


def ids(count, seed=0):
    return torch.randint(3, VOCABULARY, (1, count), generator=torch.Generator().manual_seed(seed))


def extend(conversation, count):
    return torch.cat([conversation, ids(count, seed=conversation.shape[1])], dim=1)


def edit(conversation, position):
    """It is the same up to `position`, and has five other tokens from there."""
    edited = extend(conversation[:, :position], 5)
    edited[0, position] = 3 + (conversation[0, position] == 3)
    return edited


def padded(rows, width=0):
    width = max(width, *(row.shape[1] for row in rows))
    columns = torch.arange(width)
    return {
        "input_ids": torch.cat([torch.nn.functional.pad(r, (width - r.shape[1], 0)) for r in rows]),
        "attention_mask": torch.stack([columns >= width - row.shape[1] for row in rows]).long(),
    }


def turn(chat, model, session, input_ids, **options):
    """Returns the conversation, once its tokens and logits have matched plain `generate`."""
    options = {"max_new_tokens": 4} | WITH_LOGITS | options
    torch.manual_seed(1)
    ours = chat.generate(session, input_ids, **options)
    torch.manual_seed(1)
    plain = model.generate(input_ids, **options)
    assert type(ours) is type(plain)
    assert ours.sequences.tolist() == plain.sequences.tolist()
    torch.testing.assert_close(ours.logits, plain.logits, atol=2e-4, rtol=1e-4)
    return ours.sequences
