"""An engine's events on their way to a caller, who sees one stream even if two engines make it."""

import json
import re
import time
from collections.abc import AsyncIterator

import aiohttp

from kvtier.gateway.apis.base import ApiRequest, Json, Usage, encode
from kvtier.gateway.backends import Engine
from kvtier.gateway.errors import EngineLost
from kvtier.gateway.monitoring import Record
from kvtier.gateway.reply import Reply

# Other events pass unparsed. A quote within a JSON string is escaped, so no text can match.
_NOTABLE = re.compile(rb'"(?:usage|response|error)": ?\{|"finish_reason": ?"')
_FAILED = re.compile(rb'"error": ?\{|"finish_reason": ?"(?:abort|error)"')
_ENDED = re.compile(rb'"finish_reason": ?"')


def _split(event: bytes) -> tuple[bytes, Json | None]:
    head, mark, data = event.partition(b"data:")
    return head + mark + b" ", json.loads(data) if data.lstrip().startswith(b"{") else None


async def _batches(answer: aiohttp.ClientResponse) -> AsyncIterator[list[bytes]]:
    """Whole events, so that an engine's death never leaves half of one with the caller."""
    rest = bytearray()
    async for data in answer.content.iter_any():
        rest += data
        # Or an event that repeats a large request would be searched anew for each of its parts.
        if b"\n" in data:
            *events, last = bytes(rest).replace(b"\r\n", b"\n").split(b"\n\n")
            rest[:] = last
            yield events
    if rest.strip():
        yield [bytes(rest)]


class Stream:
    def __init__(self, request: ApiRequest, reply: Reply, record: Record) -> None:
        self._request = request
        self._reply = reply
        self._record = record
        options = request.fields.stream_options or {}
        self._hides_usage = request.asks_for_usage and not options.get("include_usage")
        if request.asks_for_usage:
            request.body["stream_options"] = options | {"include_usage": True}
        self._sent: list[bytes] = []
        """Of the latest engine's events."""
        self._head: Json | None = None
        """What the first engine has called the reply, once another goes on with it."""
        self.resumed_tokens = 0
        """Those of the reply that the latest engine was given as a part of its prompt."""

    @property
    def has_ended(self) -> bool:
        """Whether the caller has all of the reply, and has been told why it ends."""
        if not self._request.asks_for_usage:
            return self._record.usage is not None
        return sum(bool(_ENDED.search(event)) for event in self._sent) >= self._request.replies

    async def relay(self, engine: Engine, answer: aiohttp.ClientResponse) -> None:
        """Raises `EngineLost`."""
        unsent: list[bytes] = []
        async for events in _batches(answer):
            for event in events:
                if _NOTABLE.search(event) or self._head is not None:
                    # An engine that is dying ends its streams in good form.
                    if _FAILED.search(event) and not await engine.probe():
                        raise EngineLost(f"{engine.url} has failed")
                    event = await self._edit(event)
                unsent += [event] if event else []
            # A preamble waits, since until the caller has seen one, any engine may start afresh.
            if unsent and (self._sent or not self._request.is_preamble(unsent[-1])):
                if self._record.first_token_seconds is None:
                    self._record.first_token_seconds = time.monotonic() - self._record.began_at
                self._sent += unsent
                await self._reply.send(b"\n\n".join([*unsent, b""]))
                unsent = []

    def resume(self) -> str | None:
        """Readies the request for another engine. Gives the text that is now a part of its prompt.

        None if the caller has seen something that no other engine can go on from.
        """
        sent, self._sent = [_split(event)[1] for event in self._sent], []
        texts = [self._request.text_in(event) for event in sent if event is not None]
        if None in texts:
            return None
        text = "".join(filter(None, texts))
        if text and not self._request.go_on_from(text):
            return None
        if self._head is None and (first := next(filter(None, sent), None)):
            self._head = {name: first[name] for name in ("id", "created") if name in first}
        return text

    async def _edit(self, event: bytes) -> bytes:
        prefix, data = _split(event)
        if data is None:
            return event
        if failure := data.get("error"):
            self._record.error = "engine_error"
            self._record.status = (
                failure.get("code") if isinstance(failure.get("code"), int) else 500
            )
            return event
        if usage := self._request.usage_in(data):
            moved = self.resumed_tokens
            prompt_tokens = max(usage.prompt_tokens - moved, 0)
            cached_tokens = min(usage.cached_tokens, prompt_tokens)
            self._record.usage = Usage(
                prompt_tokens, usage.completion_tokens + moved, cached_tokens
            )
            if self._hides_usage and not data.get("choices"):
                return b""
            if moved:
                data["usage"] |= {
                    "prompt_tokens": prompt_tokens,
                    "completion_tokens": usage.completion_tokens + moved,
                }
                if data["usage"].get("prompt_tokens_details"):
                    data["usage"]["prompt_tokens_details"]["cached_tokens"] = cached_tokens
        if self._head is not None:
            for choice in data.get("choices", ()):
                choice.get("delta", {}).pop("role", None)
            return prefix + encode(data | self._head)
        return prefix + encode(data) if await self._request.edit(data) else event
