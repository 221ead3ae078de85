"""Conversations, as an application has them through OpenAI's own client."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import openai

from kvtier_bench.daemon import TIMEOUT_SECONDS

CITIES = ["Oslo", "Lima", "Cairo", "Perth"]
_CITY = {"type": "object", "properties": {"city": {"enum": CITIES}}, "required": ["city"]}
_WEATHER = {"name": "weather", "parameters": _CITY | {"additionalProperties": False}}
_SIGHTS = ["market", "harbour", "museum", "old town", "river", "station", "castle", "park"]
_CALL_TOKENS = 40


def client_of(url: str, key: str) -> openai.AsyncOpenAI:
    """It never retries, which would hide a failure."""
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=TIMEOUT_SECONDS, http_client=http
    )


def travel_notes(name: str, days: int) -> str:
    """No two names' notes begin alike."""
    choose = random.Random(name).choice
    notes = (
        f"On day {day} we saw the {choose(_SIGHTS)} of {choose(CITIES)} and its {choose(_SIGHTS)}."
        for day in range(1, days + 1)
    )
    return f"These are the notes of {name}. {' '.join(notes)} Where should we go next?"


@dataclass
class Answer:
    request_id: str = ""
    text: str = ""
    arguments: str = ""
    """Of its tool call."""
    first_token_seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


@dataclass
class Chat:
    client: openai.AsyncOpenAI
    model: str
    name: str
    has_tools: bool = True
    extra_body: dict[str, Any] = field(default_factory=dict)
    messages: list[Any] = field(default_factory=list)

    def add(self, text: str) -> "Chat":
        """The tool's result if a call awaits one, and else the user's next message."""
        calls = self.messages[-1].get("tool_calls") if self.messages else None
        speaker = {"role": "tool", "tool_call_id": calls[0]["id"]} if calls else {"role": "user"}
        self.messages.append(speaker | {"content": text})
        return self

    async def reply(
        self, tokens: int | None, on_text: Callable[[Answer], None] = lambda _: None
    ) -> Answer:
        """Streams a reply of so many tokens, or with None a call of the tool."""
        options: dict[str, Any] = {}
        if self.has_tools:
            options["tools"] = [{"type": "function", "function": _WEATHER}]
        if tokens is None:
            options["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
        began_at, call_id = time.monotonic(), ""
        stream = await self.client.chat.completions.create(
            model=self.model,
            messages=self.messages,
            max_completion_tokens=tokens or _CALL_TOKENS,
            temperature=0,
            user=self.name.partition("-")[0],
            stream=True,
            stream_options={"include_usage": True},
            extra_headers={"X-Session-Id": self.name},
            extra_body={"ignore_eos": tokens is not None, **self.extra_body},
            **options,
        )
        answer = Answer(stream.response.headers.get("X-Request-Id", ""))
        async for chunk in stream:
            answer.first_token_seconds = answer.first_token_seconds or time.monotonic() - began_at
            for delta in (choice.delta for choice in chunk.choices):
                answer.text += delta.content or ""
                for call in delta.tool_calls or ():
                    call_id = call.id or call_id
                    answer.arguments += (call.function and call.function.arguments) or ""
                on_text(answer)
            if usage := chunk.usage:
                details = usage.prompt_tokens_details
                answer.cached_tokens = (details and details.cached_tokens) or 0
                answer.prompt_tokens, answer.output_tokens = (
                    usage.prompt_tokens,
                    usage.completion_tokens,
                )
        self.messages.append({"role": "assistant", "content": answer.text})
        if answer.arguments:
            function = {"name": "weather", "arguments": answer.arguments}
            self.messages[-1]["tool_calls"] = [
                {"id": call_id, "type": "function", "function": function}
            ]
        return answer
