"""What the policy learns from reaches it from the engine, with no word from the client."""

import sys
from types import SimpleNamespace

from tests.support.kv import tokens_for
from tests.support.signals import byte_tokenizer, expected, watch

REPLY_TOKENS = 70


def test_tool_calls_turns_and_additions(make_daemon, start, monkeypatch):
    tokenizer = byte_tokenizer()
    module = SimpleNamespace(cached_tokenizer_from_config=lambda _: tokenizer)
    monkeypatch.setitem(sys.modules, "vllm.tokenizers", module)
    turns = watch(daemon := make_daemon())
    settings, changes = {"address": daemon.address}, {"model_config.skip_tokenizer_init": False}

    def turn(engine, prompt, session, last):
        request = engine.add(prompt, 1000, session)
        engine.step_until(lambda: request.num_output_tokens == REPLY_TOKENS)
        request.all_token_ids[-1] = tokenizer.convert_tokens_to_ids(last)
        engine.finish(request, "stop")
        engine.drain()
        return request.all_token_ids

    # With its own prefix cache, the engine restores nothing, and the daemon sees only saves.
    cases = [(None, False), (None, True), ("chat", False)]
    for seed, (session, caching) in enumerate(cases):
        engine = start(settings, changes=changes, caching=caching)
        so_far = turn(engine, tokens_for(seed, 600), session, "</tool_call>")
        so_far = turn(engine, so_far + tokens_for(7, 40), session, "</tool_call>")
        turn(engine, so_far + tokens_for(8, 300), session, "<|im_end|>")
    each = [expected(1, "tool_call"), expected(2, "tool_call", 40), expected(3, "stop", 300)]
    assert turns(9) == each * len(cases)
