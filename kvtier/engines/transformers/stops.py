"""Finds the tokenizer by which a reply can be known for a tool call."""

from functools import cached_property
from typing import Any

from transformers import AutoTokenizer

from kvtier.engines.tool_calls import ToolCalls, load_tool_calls


class ToolCallFinder:
    def __init__(self, name_or_path: str) -> None:
        self._name_or_path = name_or_path
        self._given: tuple[Any, ToolCalls | None] | None = None

    def find(self, tokenizer: Any) -> ToolCalls | None:
        """By the tokenizer that `generate` was given, or else by the one beside the weights."""
        if tokenizer is None:
            return self._own
        if (given := self._given) is None or given[0] is not tokenizer:
            given = self._given = tokenizer, load_tool_calls(lambda: tokenizer)
        return given[1]

    @cached_property
    def _own(self) -> ToolCalls | None:
        """It downloads nothing, and runs none of the model's code."""
        if not self._name_or_path:
            return None
        return load_tool_calls(
            lambda: AutoTokenizer.from_pretrained(
                self._name_or_path, local_files_only=True, trust_remote_code=False
            )
        )
