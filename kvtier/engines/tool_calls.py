"""Tells from a reply's token ids whether it calls a tool, and so whether a program will answer it.

Engines parse tool calls in their API server, long after the KV was saved, so this goes by the
tokenizer alone. The answer is only a hint: the policy learns how far it predicts a return.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

log = logging.getLogger(__name__)

TOOL_CALL = "tool_call"

# Added tokens that open or close a call. Some tokenizers have no chat template to ask.
_MARKER = re.compile(
    r"(tool|function).?(calls?|requests?)|python_tag|\|call\||\|DSML\||action_start", re.IGNORECASE
)
# Calls in plain text: JSON with a name, or a list of Python calls, or between tags.
_OPENING = re.compile(r'\s*((functools)?\[?\s*\{\s*"name"\s*:\s*"|\[[\w.]+\((\w+=|\)))')
_JSON_ARGUMENTS = re.compile(r'"(arguments|parameters)"\s*:')
_CLOSING = re.compile(r"</[\w:]*(tool_calls?|function_calls?|function)>\s*(<[^<>]*>\s*)?$")
_OPENING_TOKENS = 40
_CLOSING_TOKENS = 12

_FUNCTION = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}
# Mistral's templates insist on an id of nine characters.
_CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {}}}


class ToolCalls:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is one of transformers' or of vLLM's."""
        self._tokenizer = tokenizer
        added: dict[str, int] = dict(tokenizer.get_added_vocab())
        # vLLM's tokenizer for Mistral has its markers only among these.
        added.update(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False))
        # DeepSeek writes its bars in full width.
        named = {it for text, it in added.items() if _MARKER.search(text.replace("\uff5c", "|"))}
        self._markers = frozenset(named | _template_marker(tokenizer, set(added.values())))
        self._vocabulary_size = len(tokenizer)

    def stop(self, reason: str, reply: Sequence[int]) -> str:
        """The hint for a reply that ended for this reason, in the words of OpenAI's API."""
        return TOOL_CALL if reason == "stop" and self._is_call(reply) else reason

    def _is_call(self, reply: Sequence[int]) -> bool:
        if not self._markers.isdisjoint(reply):
            return True
        head = self._text(reply[:_OPENING_TOKENS])
        if opening := _OPENING.match(head):
            return "{" not in opening[0] or bool(_JSON_ARGUMENTS.search(head))
        return bool(_CLOSING.search(self._text(reply[-_CLOSING_TOKENS:])))

    def _text(self, tokens: Sequence[int]) -> str:
        # A model's vocabulary is padded beyond its tokenizer's, and it may sample from there.
        known = [token for token in tokens if 0 <= token < self._vocabulary_size]
        try:
            return str(self._tokenizer.decode(known, skip_special_tokens=True))
        except Exception:  # noqa: BLE001 - this runs in an engine's loop, which a hint must not end
            return ""


def load_tool_calls(load_tokenizer: Callable[[], Any]) -> ToolCalls | None:
    """None if there is no tokenizer that will do. A hint is no reason to stop an engine."""
    try:
        return ToolCalls(load_tokenizer())
    except Exception as error:  # noqa: BLE001 - each kind of tokenizer fails in its own way
        log.info("kvtier can't tell tool calls without the model's tokenizer: %r", error)
        return None


def _template_marker(tokenizer: Any, added: set[int]) -> set[int]:
    """The last added token that the chat template writes for a call and not for an answer.

    The earlier ones may be those of reasoning, which an answer can have too.
    """

    def render(**reply: Any) -> list[int]:
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", **reply}]
        tools = [{"type": "function", "function": _FUNCTION}]
        text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        return [it for it in tokenizer.encode(text, add_special_tokens=False) if it in added]

    try:
        answer, call = render(content="Hi"), render(content="", tool_calls=[_CALL])
    except Exception:  # noqa: BLE001 - a template is a program, and may raise anything
        return set()
    extra = Counter(call) - Counter(answer)
    return set([token for token in call if token in extra][-1:])
