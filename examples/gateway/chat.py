"""A chat request: what it will cost, and how advice changes it."""

from typing import Any

from pydantic import BaseModel, Field

import kvtier

# The gateway has no tokenizer. These err on the large side.
_BYTES_PER_TOKEN = 3
_TOKENS_PER_IMAGE = 1500
_TOKENS_PER_MESSAGE = 8
_MOST_TOKENS = 2**24
# A feature is a field of the request, with any others that need it.
_FIELDS = {
    "tools": ("tools", "tool_choice", "parallel_tool_calls"),
    "logprobs": ("logprobs", "top_logprobs"),
}
_INSTRUCTIONS = ("system", "developer")


class TooLong(ValueError):
    pass


class Message(BaseModel, extra="allow"):
    role: str
    content: str | list[dict[str, Any]] | None = None

    @property
    def images(self) -> int:
        parts = self.content if isinstance(self.content, list) else []
        return sum(part.get("type") == "image_url" for part in parts)

    @property
    def tokens(self) -> int:
        content = self.content or ""
        if isinstance(content, list):
            content = "".join(str(part.get("text", "")) for part in content)
        size = len(f"{content}{self.model_extra or ''}".encode(errors="replace"))
        return _TOKENS_PER_MESSAGE + size // _BYTES_PER_TOKEN + self.images * _TOKENS_PER_IMAGE


class Chat(BaseModel, extra="allow"):
    model: str
    messages: list[Message] = Field(min_length=1)
    stream: bool | None = None
    cache_salt: str | None = Field(None, min_length=1)
    max_tokens: int | None = Field(None, gt=0, le=_MOST_TOKENS)
    max_completion_tokens: int | None = Field(None, gt=0, le=_MOST_TOKENS)
    n: int | None = Field(None, gt=0, le=128)
    best_of: int | None = Field(None, gt=0, le=128)

    @property
    def replies(self) -> int:
        return max(self.n or 1, self.best_of or 1)

    @property
    def tokens(self) -> int:
        return self._tool_tokens + sum(message.tokens for message in self.messages)

    @property
    def _tool_tokens(self) -> int:
        return len(str((self.model_extra or {}).get("tools") or "")) // _BYTES_PER_TOKEN

    @property
    def output_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def has_images(self) -> bool:
        return any(message.images for message in self.messages)

    def body(self, ticket: kvtier.AsyncTicket | None) -> dict[str, Any]:
        """The request as the ticket advises it."""
        body = self.model_dump(exclude_unset=True)
        if ticket is None:
            return body
        body["model"] = ticket.model
        for feature in ticket.features_off:
            for field in _FIELDS.get(feature, (feature,)):
                body.pop(field, None)
        if ticket.max_output_tokens:
            body.pop("max_completion_tokens", None)
            each = max(
                1, ticket.max_output_tokens // max(body.get("n") or 1, body.get("best_of") or 1)
            )
            body["max_tokens"] = min(self.output_tokens or each, each)
        if ticket.max_context_tokens:
            kept = self._latest(ticket.max_context_tokens - self._tool_tokens * ("tools" in body))
            body["messages"] = [message.model_dump(exclude_unset=True) for message in kept]
        return body

    def _latest(self, most_tokens: int) -> list[Message]:
        """The instructions, and as many of the last exchanges as fit."""
        sizes = [message.tokens for message in self.messages]
        tokens, kept = sum(sizes), list[Message]()
        for at, message in enumerate(self.messages):
            if tokens <= most_tokens and (message.role == "user" or at == len(kept)):
                return kept + self.messages[at:]
            if message.role in _INSTRUCTIONS:
                kept.append(message)
            else:
                tokens -= sizes[at]
        raise TooLong("while the service is busy, the last message is too long; shorten it")
