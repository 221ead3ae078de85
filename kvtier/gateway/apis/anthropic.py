"""Anthropic's route."""

from kvtier.gateway.apis.base import ApiRequest, Json, Usage

COUNT_PATH = "/v1/messages/count_tokens"
_TEMPLATE_FIELDS = (
    "messages",
    "system",
    "tools",
    "tool_choice",
    "thinking",
    "chat_template_kwargs",
)
_CACHED_FIELDS = ("cache_read_input_tokens", "cache_creation_input_tokens")


class Messages(ApiRequest):
    path = "/v1/messages"
    prompt_fields = ("messages", "system", "tools")

    @property
    def user(self) -> str:
        metadata = self.body.get("metadata")
        user = metadata.get("user_id") if isinstance(metadata, dict) else None
        return user if isinstance(user, str) else super().user

    def cap_replies(self, tokens: int) -> None:
        super().cap_replies(tokens)
        # The engine refuses a budget that leaves no room for the answer.
        thinking = self.body.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        if isinstance(budget, int) and budget >= tokens:
            self.body["thinking"] = {"type": "disabled"}

    def counting(self) -> tuple[str, Json]:
        return COUNT_PATH, {name: self.body[name] for name in _TEMPLATE_FIELDS if name in self.body}

    def opens_exchange(self, message: Json) -> bool:
        content = message.get("content")
        return super().opens_exchange(message) and not any(
            isinstance(part, dict) and part.get("type") == "tool_result"
            for part in (content if isinstance(content, list) else ())
        )

    def usage_in(self, answer: Json) -> Usage | None:
        if (usage := super().usage_in(answer)) is None:
            return None
        read, created = (answer["usage"].get(name) or 0 for name in _CACHED_FIELDS)
        return Usage(usage.prompt_tokens + read + created, usage.completion_tokens, read)
