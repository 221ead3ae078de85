"""Whose conversation a request is, and the salt that keeps its KV from other tenants."""

import hashlib
import json
import secrets
from collections import OrderedDict
from typing import Any, NamedTuple

from kvtier.core.limits import check_name
from kvtier.engines.vllm.sessions import stored_session_id

from .chat import Chat, Message

# Some 20 minutes of 400 turns a second, in about 130 MiB.
_REMEMBERED_TURNS = 2**19
_MOST_ALIKE = 1024
# With these a caller could name, to vLLM or SGLang, what another has stored.
_ENGINES_OWN = ("kv_transfer_params", "ec_transfer_params", "session_id", "session_params")


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class Session(NamedTuple):
    id: str
    """What the daemon knows it by, in `admit` and `locate` as in the engine's saves."""
    engine_id: str | None
    """For `kv_transfer_params`. With None, the engine stores KV by its prefix, and no history."""
    salt: str | None

    def confine(self, body: dict[str, Any]) -> None:
        """Make a request's body name this session and this salt, and no others."""
        for field in _ENGINES_OWN:
            body.pop(field, None)
            if isinstance(extra := body.get("vllm_xargs"), dict):
                extra.pop(field, None)
        if self.engine_id is not None:
            body["kv_transfer_params"] = {"session_id": self.engine_id}
        if self.salt is None:
            return
        body["cache_salt"] = self.salt
        # vLLM keeps an image under the uuid that a caller gives it, whatever the salt.
        for message in body["messages"]:
            content = message.get("content")
            for part in content if isinstance(content, list) else ():
                if part.get("uuid") is not None:
                    part["uuid"] = _digest(self.salt, part["uuid"])


class Sessions:
    def __init__(self) -> None:
        self._turns: OrderedDict[int, list[str]] = OrderedDict()
        """By the messages of an unnamed request: the conversations that have sent just those."""

    def find(self, chat: Chat, tenant: str | None, name: str | None) -> Session:
        """Raises `kvtier.InvalidArgument`."""
        # A caller's own salt divides its tenant's KV further, and never leads out of it.
        salt = chat.cache_salt if tenant is None else _digest(tenant, chat.cache_salt)
        if name:
            engine_id = name if tenant is None else f"{len(tenant)}:{tenant}/{name}"
            check_name("X-Session-Id, with the tenant's name", engine_id)
            return Session(stored_session_id(engine_id, salt), engine_id, salt)
        replies = [at for at, it in enumerate(chat.messages) if it.role == "assistant"]
        if replies and (alike := self._turns.get(_turn(chat, salt, chat.messages[: replies[-1]]))):
            # Each of those who wrote the same goes on as one of them. No history hangs on which.
            alike.insert(0, alike.pop())
            return Session(alike[0], None, salt)
        return Session(f"unnamed-{secrets.token_hex(16)}", None, salt)

    def admitted(self, chat: Chat, session: Session) -> None:
        """Its next turn then keeps its node, and its place before newcomers."""
        if session.engine_id is None:
            turn = _turn(chat, session.salt, chat.messages)
            others = [it for it in self._turns.pop(turn, ()) if it != session.id]
            self._turns[turn] = [*others[-_MOST_ALIKE:], session.id]
            if len(self._turns) > _REMEMBERED_TURNS:
                self._turns.popitem(last=False)


def _turn(chat: Chat, salt: str | None, messages: list[Message]) -> int:
    """Without the replies, since clients trim those as they send them back."""
    sent = [None if it.role == "assistant" else it.model_dump() for it in messages]
    return int(_digest(salt, (chat.model_extra or {}).get("user"), sent)[:32], 16)
