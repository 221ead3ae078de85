"""How many tokens a request will take, and how to make it take fewer.

The engine counts, so the tokenizer and the chat template are the model's own. A conversation's
later turns send it only their new messages, since the rest has been counted before.
"""

import contextlib
import hashlib
import math
from collections import OrderedDict, deque
from collections.abc import Hashable

from kvtier.core.limits import MAX_TOKENS
from kvtier.gateway.apis.base import ApiRequest, Json, Usage, content_of, encode
from kvtier.gateway.backends import Backends
from kvtier.gateway.errors import EngineLost, invalid
from kvtier.gateway.processes.shared import FIELD_BYTES, SharedMemory

_REMEMBERED_KINDS = 2**18
# A turn that adds more is counted whole.
_MOST_NEW_MESSAGES = 64
# What the usual templates put around a message.
_TOKENS_PER_MESSAGE = 5
# For an engine that does not count. These err on the large side.
_BYTES_PER_TOKEN = 3
_TOKENS_PER_MEDIUM = 1500
_MOST_CHARACTERS_PER_TOKEN = 16
_FIRST_OUTPUT_TOKENS = 512
_AVERAGED_REPLIES = 32
_INSTRUCTIONS = ("system", "developer")


class PromptCounter:
    def __init__(self, backends: Backends, shared: SharedMemory) -> None:
        self._backends = backends
        self._shared = shared

    async def count(self, request: ApiRequest, model: str, tenant: str | None) -> tuple[int, bytes]:
        """The prompt's tokens, and a key for `learn`."""
        others = [name for name in request.prompt_fields if name != request.messages_field]
        head = tenant, model, request.path, [request.body.get(name) for name in others]
        hashed, messages = hashlib.sha256(encode(head)), request.messages
        keys = deque([hashed.digest()[:FIELD_BYTES]], _MOST_NEW_MESSAGES + 1)
        for message in messages:
            hashed.update(encode(message))
            keys.appendleft(hashed.digest()[:FIELD_BYTES])
        with self._shared.table() as table:
            found = ((new, value) for new, key in enumerate(keys) if (value := table.get(key)))
            new, known = next(found, (0, None))
        key = keys[0]
        if known and not (added := content_of(messages[len(messages) - new :])).media:
            known_tokens, frames = int.from_bytes(known), _TOKENS_PER_MESSAGE * new
            return known_tokens + frames + await self.count_text(added.text, model), key
        if (asked := request.counting()) and (tokens := await self._ask(model, *asked)):
            return tokens, key
        text, token_ids, media = content_of(request.prompt)
        others_tokens = token_ids + _TOKENS_PER_MEDIUM * media + _TOKENS_PER_MESSAGE * len(messages)
        return others_tokens + await self.count_text(text, model), key

    def most_tokens(self, request: ApiRequest, model: str) -> int:
        return min(request.replies * self._backends.context_tokens(model), MAX_TOKENS)

    def learn(self, key: bytes, tokens: int) -> None:
        with self._shared.table() as table:
            table.put(key, max(tokens, 0).to_bytes(FIELD_BYTES))

    async def count_text(self, text: str, model: str) -> int:
        if not text:
            return 0
        if tokens := await self._ask(
            model, "/tokenize", {"prompt": text, "add_special_tokens": False}
        ):
            return tokens
        self._backends.estimated_prompts[model].own += 1
        return math.ceil(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN)

    async def shorten(
        self, request: ApiRequest, model: str, tenant: str | None, tokens: int, most: int
    ) -> bool:
        """Drops the oldest exchanges until `most` tokens hold the prompt. Says if any went.

        It cuts in steps of half of that. So the next few turns start alike, and find their KV.
        """
        is_cut = False
        while tokens > most:
            messages = request.messages
            sizes = [len(content_of(message).text) + 1 for message in messages]
            per_token = (sum(sizes) + 1) / tokens
            wanted = math.ceil(2 * (tokens - most) / most) * most / 2 * per_token
            cut = dropped = 0
            for at, message in enumerate(messages):
                if dropped and request.opens_exchange(message):
                    cut = at
                    if dropped >= wanted:
                        break
                dropped += 0 if message.get("role") in _INSTRUCTIONS else sizes[at]
            if not cut:
                raise invalid(
                    f"the service is busy, and takes only {most} tokens; shorten the last message"
                )
            messages[:cut] = [it for it in messages[:cut] if it.get("role") in _INSTRUCTIONS]
            (tokens, _), is_cut = await self.count(request, model, tenant), True
        return is_cut

    async def _ask(self, model: str, path: str, body: Json) -> int | None:
        """None leaves a bad prompt for the engine to refuse, in its own words."""
        # It has no ticket yet, so a prompt far past the context must not cost an engine seconds.
        if len(content_of(body).text) > _MOST_CHARACTERS_PER_TOKEN * self._backends.context_tokens(
            model
        ):
            return None
        for engine in self._backends.least_busy(model)[:2]:
            with contextlib.suppress(EngineLost):
                found = await engine.ask(path, body | {"model": model})
                return (found and (found.get("count") or found.get("input_tokens"))) or None
        return None


class ReplyLengths:
    """Most replies end far below their limit, so a ticket reserves what such replies have taken."""

    def __init__(self) -> None:
        self._means: OrderedDict[Hashable, tuple[float, int]] = OrderedDict()
        """The share of the limit that was used, and how many replies that rests on."""

    def expected(self, request: ApiRequest, model: str, tenant: str | None) -> int:
        share, _ = self._means.get(_kind(request, model, tenant), (1.0, 0))
        return math.ceil(share * _most_tokens(request))

    def learn(self, request: ApiRequest, model: str, tenant: str | None, usage: Usage) -> None:
        kind = _kind(request, model, tenant)
        share, count = self._means.get(kind, (1.0, 0))
        count = min(count + 1, _AVERAGED_REPLIES)
        share += (usage.completion_tokens / _most_tokens(request) - share) / count
        self._means[kind] = share, count
        self._means.move_to_end(kind)
        if len(self._means) > _REMEMBERED_KINDS:
            self._means.popitem(last=False)


def _kind(request: ApiRequest, model: str, tenant: str | None) -> Hashable:
    return tenant, model, (request.limit or 0).bit_length()


def _most_tokens(request: ApiRequest) -> int:
    return request.replies * (request.limit or _FIRST_OUTPUT_TOKENS)
