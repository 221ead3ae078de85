"""Replies are in the formats that vLLM's tool parsers read."""

import pytest

from kvtier.engines.tool_calls import ToolCalls, load_tool_calls
from tests.support.signals import byte_tokenizer

CALL = '{"name": "f", "arguments": {"a": 1}}'
BAR = "\uff5c"
# By family: its added tokens, and a call.
FAMILIES = {
    "qwen": (["<tool_call>", "</tool_call>"], f"Let me see.<tool_call>{CALL}</tool_call>"),
    "mistral": (["[TOOL_CALLS]", "[TOOL_RESULTS]"], '[TOOL_CALLS]f{"a": 1}'),
    "llama built-in": (["<|python_tag|>"], '<|python_tag|>search.call(query="a")'),
    "llama json": ([], '{"name": "f", "parameters": {"a": 1}}'),
    "pythonic": ([], "[get_weather(city='Oslo'), now()]"),
    "deepseek v3": ([f"<{BAR}tool▁calls▁begin{BAR}>"], f"<{BAR}tool▁calls▁begin{BAR}>f"),
    "deepseek v3.2": ([f"{BAR}DSML{BAR}"], f"<{BAR}DSML{BAR}function_calls>f"),
    "kimi": (["<|tool_calls_section_begin|>"], "<|tool_calls_section_begin|>functions.f:0"),
    "gpt-oss": (["<|call|>", "<|return|>"], 'commentary to=functions.f {"a": 1}<|call|>'),
    "gemma": (["<|tool_call>"], "<|tool_call>call:f{a:1}"),
    "phi": ([], f"functools[{CALL}]"),
    "required by the request": ([], f"[{CALL}]"),
    "tags in plain text": ([], f"Let me see.<tool_call>{CALL}</tool_call>\n"),
}
ANSWERS = [
    "",
    "It is raining.",
    '{"name": "Ada", "born": 1815}',
    "[1] says so (see there).",
    "[Oslo](https://example.com)",
    "A model writes <tool-call> or calls a function.",
]


def stops(tokenizer, *replies, reason="stop"):
    calls = ToolCalls(tokenizer)
    return [calls.stop(reason, tokenizer.encode(reply)) for reply in replies]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_told_from_an_answer_with_no_chat_template(family):
    added, call = FAMILIES[family]
    tokenizer = byte_tokenizer([*added, "<|end|>"], None)
    # As in a real vocabulary, a word is one token.
    tokenizer.add_tokens(["tool_", "_call", "arguments", "parameters", "functools"])
    assert stops(tokenizer, call, call + "<|end|>") == ["tool_call"] * 2
    assert set(stops(tokenizer, *(answer + "<|end|>" for answer in ANSWERS))) == {"stop"}
    assert stops(tokenizer, call, reason="length") == ["length"]


def test_the_chat_template_tells_the_marker_of_an_unknown_family():
    template = (
        "{% if tools %}Write <|go|>.{% endif %}{% for m in messages %}{{ m.content }}"
        "{% if m.tool_calls %}<|plan|><|do|>f<|go|>{% endif %}<|end|>{% endfor %}"
    )
    tokenizer = byte_tokenizer(["<|plan|>", "<|do|>", "<|go|>", "<|end|>"], template)
    replies = "<|plan|>Hm.<|do|>f<|go|><|end|>", "<|plan|>Hm. Yes.<|end|>"
    assert stops(tokenizer, *replies) == ["tool_call", "stop"]


def test_a_template_that_raises_and_ids_past_the_vocabulary_do_no_harm():
    calls = ToolCalls(byte_tokenizer(template="{{ raise_exception('no tools') }}"))
    assert [calls.stop("stop", it) for it in ([70, 2**31], [258, 2**31])] == ["stop", "tool_call"]
    assert load_tool_calls(object) is None


def test_a_tokenizer_that_fails_to_decode_leaves_the_reason_as_it_was(monkeypatch):
    monkeypatch.setattr(type(tokenizer := byte_tokenizer()), "decode", None)
    assert stops(tokenizer, CALL) == ["stop"]
