"""What the policy learns from reaches it from `generate`, with no word from the caller."""

import torch
from transformers import AutoModelForCausalLM

from kvtier.engines.transformers import SessionModel
from tests.engines.transformers.models import tiny
from tests.support.signals import byte_tokenizer, expected, watch


def test_tool_calls_turns_and_additions(make_daemon, tmp_path):
    tokenizer, turns = byte_tokenizer(), watch(daemon := make_daemon())
    bare = tiny(vocab_size=len(tokenizer))
    for part in (tokenizer, bare):
        part.save_pretrained(tmp_path)

    def turn(chat, prompt, last, **options):
        """The reply is 70 tokens, which end in `last`."""
        end, length = tokenizer.convert_tokens_to_ids(last), len(prompt) + 69
        return chat.generate(
            None,
            torch.tensor([prompt]),
            max_new_tokens=80,
            eos_token_id=end,
            prefix_allowed_tokens_fn=lambda _, ids: [end if len(ids) == length else 70],
            **options,
        )[0].tolist()

    with daemon.client() as client:
        chat = SessionModel(AutoModelForCausalLM.from_pretrained(tmp_path), client, timeout=60)
        so_far = turn(chat, [1] * 300, "</tool_call>")
        turn(chat, so_far + [2] * 40, "<|im_end|>")
        # A model that came from no folder has only the tokenizer that `generate` is given.
        chat = SessionModel(bare, client, timeout=60)
        turn(chat, [3] * 300, "</tool_call>", tokenizer=tokenizer)
        turn(chat, [4] * 300, "</tool_call>")
    assert turns(4) == [
        *(expected(1, "tool_call"), expected(2, "stop", 40)),
        *(expected(1, "tool_call"), expected(1, "stop")),
    ]
