"""What the policy learns from reaches it from real vLLM, with no word from the client."""

import pytest
import transformers

from tests.real_engines.vllm.server import Server
from tests.real_engines.vllm.test_models import SIZES, build
from tests.support.signals import byte_tokenizer, expected, watch

pytestmark = pytest.mark.timeout(900)


def test_tool_calls_turns_and_additions(make_daemon, tmp_path):
    # Only the chat template tells that this token ends a call.
    template = "{% for m in messages %}{{ m.content }}{{ '<|go|>' if m.tool_calls }}{% endfor %}"
    tokenizer = byte_tokenizer(["<|go|>", "<|end|>"], template)
    tokenizer.save_pretrained(tmp_path)
    build(transformers.LlamaConfig(**SIZES), tmp_path)
    turns = watch(daemon := make_daemon(host_memory="256MiB", disk_size=0))

    def turn(prompt, last):
        end = [tokenizer.convert_tokens_to_ids(last)]
        ending = {"logit_bias": {end[0]: 100}, "stop_token_ids": end, "min_tokens": 69}
        reply = server.complete(prompt, 80, allowed_token_ids=[70, *end], **ending)
        assert reply.tokens == [70] * 69 + end
        return prompt + reply.tokens

    with Server(daemon, "--num-gpu-blocks-override", 80, model=tmp_path) as server:
        so_far = turn([1] * 300, "<|go|>")
        server.forget()
        so_far = turn(so_far + [2] * 40, "<|go|>")
        turn(so_far + [3] * 300, "<|end|>")
        seen = turns(3)
    assert seen == [
        expected(1, "tool_call"),
        expected(2, "tool_call", 40),
        expected(3, "stop", 300),
    ]
