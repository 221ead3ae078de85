"""Why a request ended, as a hint for the daemon's policy."""

from typing import Any

from kvtier.engines.tool_calls import ToolCalls, load_tool_calls


class StopReasons:
    def __init__(self, model_config: Any) -> None:
        self._tool_calls: ToolCalls | None = None
        if not model_config.skip_tokenizer_init:
            from vllm.tokenizers import cached_tokenizer_from_config

            # vLLM has loaded it in this process already, for structured outputs.
            self._tool_calls = load_tool_calls(lambda: cached_tokenizer_from_config(model_config))

    def of(self, request: Any) -> str:
        reason = str(request.get_finished_reason())
        if self._tool_calls is None or not request.num_output_tokens:
            return reason
        return self._tool_calls.stop(reason, request.all_token_ids[-request.num_output_tokens :])
