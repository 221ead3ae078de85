"""OpenAI's routes."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter

from kvtier.gateway.apis.base import (
    MESSAGES,
    ApiRequest,
    FailFast,
    Json,
    Usage,
    checked,
    content_of,
)

_TEMPLATE_FIELDS = (
    *("messages", "tools", "add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("chat_template", "chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs"),
)
# With these, the rest of a reply depends on more than its text so far.
_NOT_RESUMED_WITH = (
    *("response_format", "structured_outputs", "echo", "use_beam_search", "min_tokens"),
    *("return_token_ids", "prompt_logprobs", "prompt_embeds"),
)
_CONVERSATIONS = TypeAdapter(
    Annotated[list[FailFast[list[Json]]], Field(min_length=1, fail_fast=True)]
)


def _is_plain(request: ApiRequest) -> bool:
    is_free = request.body.get("tool_choice") in (None, "auto", "none")
    return is_free and request.replies == 1 and not any(map(request.body.get, _NOT_RESUMED_WITH))


class Chat(ApiRequest):
    path = "/v1/chat/completions"
    prompt_fields = ("messages", "tools", "documents", "chat_template", "chat_template_kwargs")
    limit_fields = ("max_completion_tokens", "max_tokens")
    asks_for_usage = True

    def counting(self) -> tuple[str, Json]:
        return "/tokenize", {
            name: self.body[name] for name in _TEMPLATE_FIELDS if name in self.body
        }

    def text_in(self, event: Json) -> str | None:
        if not event.get("choices"):
            return None
        delta = event["choices"][0]["delta"]
        has_more = any(value for name, value in delta.items() if name not in ("role", "content"))
        return None if has_more else delta.get("content") or ""

    def go_on_from(self, text: str) -> bool:
        if not _is_plain(self):
            return False
        if not self.body.get("continue_final_message"):
            self.messages.append({"role": "assistant", "content": text})
        elif isinstance(self.messages[-1].get("content"), str):
            self.messages[-1]["content"] += text
        else:
            return False
        self.body |= {"continue_final_message": True, "add_generation_prompt": False}
        return True


class ChatBatch(ApiRequest):
    path = "/v1/chat/completions/batch"
    messages_field = None
    limit_fields = Chat.limit_fields

    def _check(self) -> None:
        checked(_CONVERSATIONS, self.body.get("messages"), "messages")

    @property
    def prompts(self) -> int:
        return len(self.body["messages"])


class Completion(ApiRequest):
    path = "/v1/completions"
    prompt_fields = ("prompt",)
    messages_field = None
    default_limit = 16
    asks_for_usage = True

    @property
    def prompts(self) -> int:
        prompt, embeddings = self.body.get("prompt"), self.body.get("prompt_embeds")
        is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        count = len(prompt) if is_list else bool(prompt)  # type: ignore[arg-type]
        return max(
            1, count + (len(embeddings) if isinstance(embeddings, list) else bool(embeddings))
        )

    @property
    def limit(self) -> int | None:
        """An explicit null lifts the default."""
        return super().limit if self.body.get("max_tokens", 0) is not None else None

    def text_in(self, event: Json) -> str | None:
        return str(event["choices"][0]["text"]) if event.get("choices") else None

    def go_on_from(self, text: str) -> bool:
        if not (_is_plain(self) and isinstance(self.body.get("prompt"), str)):
            return False
        self.body["prompt"] += text
        return True


class ResponseFields(BaseModel):
    store: bool | None = None
    background: bool | None = None
    previous_response_id: str | None = None
    instructions: str | None = None
    tools: FailFast[list[Json]] | None = None


_RESPONSE_FIELDS = TypeAdapter(ResponseFields)


class Response(ApiRequest):
    path = "/v1/responses"
    prompt_fields = ("input", "instructions", "tools", "previous_input_messages")
    messages_field = "input"
    limit_fields = ("max_output_tokens",)
    on_response: Callable[[Json], Awaitable[None]]
    """Gets each state of the response, which it may change, before the caller does."""
    on_admitted: Callable[[], None]

    def _check(self) -> None:
        self.options = checked(_RESPONSE_FIELDS, self.body)
        if isinstance(text := self.body.get("input"), str):
            self.body["input"] = [{"role": "user", "content": text}]
        if self.body.get("input") != [] or not self.options.previous_response_id:
            checked(MESSAGES, self.body.get("input"), "input")

    @property
    def is_stored(self) -> bool:
        return self.options.store is not False

    def counting(self) -> tuple[str, Json] | None:
        """As the chat that the engine makes of it, since vLLM counts no such request by default."""
        if content_of(self.messages).media or self.body.get("previous_input_messages"):
            return None
        said = [("system", self.options.instructions)] if self.options.instructions else []
        for item in self.messages:
            role = item.get("role") or ("assistant" if self.is_reply(item) else "tool")
            said.append((role, content_of(item).text))
        body: Json = {"messages": [{"role": role, "content": text} for role, text in said]}
        if tools := [it for it in self.body.get("tools") or () if it.get("type") == "function"]:
            body["tools"] = [{"type": "function", "function": _function(it)} for it in tools]
        return "/tokenize", body | {"chat_template_kwargs": self.body.get("chat_template_kwargs")}

    def is_reply(self, message: Json) -> bool:
        return super().is_reply(message) or message.get("type") in ("function_call", "reasoning")

    def admitted(self) -> None:
        self.on_admitted()

    def is_preamble(self, event: bytes) -> bool:
        return event.startswith((b"event: response.created\n", b"event: response.in_progress\n"))

    async def edit(self, answer: Json) -> bool:
        if "type" in answer and "response" not in answer:
            return False
        await self.on_response(answer.get("response", answer))
        return True

    def usage_in(self, answer: Json) -> Usage | None:
        return super().usage_in(answer.get("response", answer))


def _function(tool: Json) -> dict[str, Any]:
    return {name: tool[name] for name in ("name", "description", "parameters") if name in tool}
