"""Whose conversation a request is, and what keeps its KV from other tenants."""

import hashlib
import secrets
from typing import NamedTuple

from kvtier.core.limits import check_name
from kvtier.core.owners import SIGNED_SALT, UNSTORED_SALT, Owner, keyed_digest, signed_params
from kvtier.core.salts import (
    RESPONSES_PREFIX,
    is_derived,
    salt_prefix,
    shortened_id,
    stored_session_id,
)
from kvtier.gateway.apis.base import ApiRequest, Json, encode
from kvtier.gateway.errors import Refusal, invalid
from kvtier.gateway.processes.shared import FIELD_BYTES, SharedMemory

_UNNAMED = "unnamed-"
# With these a caller could name, to vLLM or SGLang, what another has stored.
_ENGINES_OWN = ("kv_transfer_params", "ec_transfer_params", "session_params")


class Session(NamedTuple):
    tenant: str | None
    """None where the gateway has no keys."""
    name: str
    """The caller's, or else one that the gateway has made up."""
    user: str
    own_salt: str | None
    """The caller's, which divides its tenant's KV further."""
    is_named: bool
    is_returning: bool = False
    """Whether the gateway has seen an earlier turn. The daemons know of named sessions too."""
    has_response: bool = False
    """Whether a stored response is of it, and takes it along when it is deleted."""

    @property
    def id(self) -> str:
        """What the daemons know it by."""
        return stored_session_id(self.name, self.own_salt)

    @property
    def is_stored(self) -> bool:
        """A user's KV lies in a session even if that has no name, so that it can be deleted."""
        return self.is_named or self.has_response or bool(self.user)

    def shortened(self) -> "Session":
        """What is left of a conversation must not replace its stored history."""
        name = shortened_id(self.id).removeprefix(salt_prefix(self.own_salt or ""))
        return self._replace(name=name)


class Sessions:
    """Requests without a name are known by their messages, in a table that all processes share.

    It has a stack of the conversations that have sent just the same: the top one under the digest
    of the messages, and each other under a digest of that and the one above it.
    """

    def __init__(self, secret: bytes | None, shared: SharedMemory) -> None:
        """There is a secret wherever there are tenants."""
        self._secret = secret or b""
        self._shared = shared

    def find(self, request: ApiRequest, tenant: str | None, header: str | None) -> Session:
        """Raises `Refusal` or `kvtier.InvalidArgument`."""
        _check_isolation(request, tenant)
        user, salt = check_name("user", request.user, may_be_empty=True), request.fields.cache_salt
        can_store = request.takes_owner and request.prompts == 1
        if (name := _given_name(request, header)) is not None:
            if not can_store:
                raise invalid("a request with several prompts, or one for scores, takes no session")
            return Session(tenant, name, user, salt, is_named=True)
        session = Session(
            tenant,
            _UNNAMED + secrets.token_hex(FIELD_BYTES),
            user if can_store else "",
            salt,
            False,
        )
        messages = request.messages
        end = next(
            (at for at in range(len(messages), 0, -1) if request.is_reply(messages[at - 1])), 0
        )
        if not end:
            return session
        turn = _turn(request, session, messages[:end])
        with self._shared.table() as table:
            if (top := table.get(turn)) is None:
                return session
            # Each of those who wrote the same goes on as one of them. The last stays, for retries.
            table.put(turn, table.get(_below(turn, top)) or top)
        return session._replace(name=_UNNAMED + top.hex(), is_returning=True)

    def admitted(self, request: ApiRequest, session: Session) -> None:
        """Its next turn then keeps its node, and its place before newcomers."""
        if not session.is_named and request.messages:
            turn = _turn(request, session, request.messages)
            own = bytes.fromhex(session.name.removeprefix(_UNNAMED))
            with self._shared.table() as table:
                if (top := table.get(turn)) and top != own:
                    table.put(_below(turn, own), top)
                table.put(turn, own)

    def confine_media(self, request: ApiRequest, tenant: str | None) -> None:
        """vLLM keeps an image under the name that a caller gives it, whatever the salt."""
        if tenant is not None:
            for holder, key in request.media_names():
                holder[key] = keyed_digest(self._secret, "media", tenant, holder[key])

    def engine_fields(self, request: ApiRequest, session: Session) -> Json:
        """What makes a body name this session and its tenant's salt, and no others."""
        if session.tenant is None:
            params = {"session_id": session.name, "user": session.user}
            return {"kv_transfer_params": params} if session.is_stored else {}
        salt = keyed_digest(self._secret, "salt", session.tenant, session.own_salt)
        if not request.takes_owner:
            return {"cache_salt": UNSTORED_SALT + salt}
        salt = SIGNED_SALT + salt
        owner = Owner(session.id if session.is_stored else None, session.tenant, session.user)
        return {"cache_salt": salt, "kv_transfer_params": signed_params(owner, salt, self._secret)}


def _check_isolation(request: ApiRequest, tenant: str | None) -> None:
    if tenant is None:
        return
    if not request.takes_salt:
        message = f"the engine can't keep tenants apart on {request.path}; use /v1/chat/completions"
        raise Refusal(403, "not_isolated", message)
    if (request.fields.priority or 0) < 0:
        raise invalid("priority: a tenant's plan sets its class, so a request can only lower it")


def _given_name(request: ApiRequest, header: str | None) -> str | None:
    """Takes it out of the body, from all places in which vLLM or kvtier would read one."""
    body, extras = request.body, request.extra_arguments
    params = body.pop("kv_transfer_params", None) or {}
    given = [header, *(place.pop("session_id", None) for place in (body, params, extras))]
    if params:
        raise invalid(f"kv_transfer_params: only session_id is taken here, not {min(params)!r:.80}")
    for field in _ENGINES_OWN:
        if body.get(field) or extras.get(field):
            raise invalid(f"{field} is not taken here; name a session with X-Session-Id")
    names = {check_name("the session's id", name) for name in given if name is not None}
    if len(names) > 1:
        raise invalid("the request names two sessions; give X-Session-Id, or one id in the body")
    if any(name.startswith(RESPONSES_PREFIX) for name in names):
        raise invalid(f"a session's id can't start with {RESPONSES_PREFIX!r}")
    if any(map(is_derived, names)):
        raise invalid("a session's id can't end in ~shortened-HASH or ~responses-HASH")
    return names.pop() if names else None


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(encode(parts)).digest()[:FIELD_BYTES]


def _below(turn: bytes, name: bytes) -> bytes:
    return _digest(turn.hex(), name.hex())


def _turn(request: ApiRequest, session: Session, messages: list[Json]) -> bytes:
    """Without the replies, since clients trim those as they send them back."""
    said = [it for it in messages if not request.is_reply(it)]
    return _digest(session.tenant, session.own_salt, session.user, said)
