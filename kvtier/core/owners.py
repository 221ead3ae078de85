"""Whose an engine's request is, as `kv_transfer_params` says it.

Anyone who can call an engine may name a session and a user, within the engine's own tenant. Only a
holder of the gateway's secret may name another tenant. Its signature covers the session, the user
and the `cache_salt` too, so one that shows in an engine's log opens nothing else.
"""

import hmac
import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from kvtier.core.errors import InvalidArgument, PermissionDenied
from kvtier.core.limits import check_name, check_tenant
from kvtier.core.salts import stored_session_id

SECRET_VARIABLE = "KVTIER_GATEWAY_SECRET"
UNSTORED_SALT = "kvtier-unstored-"
"""A `cache_salt` that begins so keeps a request out of kvtier, on routes that carry no owner."""
SIGNED_SALT = "kvtier-signed-"
"""One that begins so is a tenant's. vLLM's beam search keeps a salt but drops the parameters, and
the KV must not then go to the engine's own tenant, beyond its owner's quotas and deletes."""
_MIN_SECRET_CHARACTERS = 32
_USER = re.compile(rb'\{\s*"user"\s*:\s*("(?:[^"\\]|\\.){0,12288}")')


class Owner(NamedTuple):
    session: str | None = None
    """The id under which the daemon stores it."""
    tenant: str = ""
    """Empty for the engine's own."""
    user: str = ""


def read_secret(environment: Mapping[str, str]) -> bytes | None:
    if not (secret := environment.get(SECRET_VARIABLE, "").strip()):
        return None
    if len(secret) < _MIN_SECRET_CHARACTERS:
        raise InvalidArgument(
            f"{SECRET_VARIABLE} has fewer than {_MIN_SECRET_CHARACTERS} characters; "
            "make one with `openssl rand -hex 32`"
        )
    return secret.encode(errors="surrogateescape")


def keyed_digest(secret: bytes, purpose: str, *parts: object) -> str:
    return hmac.digest(secret, json.dumps([purpose, *parts]).encode(), "sha256").hex()


def signed_params(owner: Owner, cache_salt: str | None, secret: bytes) -> dict[str, str | None]:
    return {
        "session_id": owner.session,
        "tenant": owner.tenant,
        "user": owner.user,
        "signature": keyed_digest(secret, "owner", *owner, cache_salt),
    }


def read_owner(params: object, cache_salt: str | None, secret: bytes | None) -> Owner:
    """The parameters come straight from an HTTP body.

    Raises `PermissionDenied` if they name a tenant without the right to, or else `InvalidArgument`.
    """
    params = params if isinstance(params, dict) else {}
    session, tenant, user = params.get("session_id"), params.get("tenant"), params.get("user") or ""
    if tenant is not None:
        if secret is None:
            raise PermissionDenied(f"it names a tenant, but the engine has no {SECRET_VARIABLE}")
        expected = keyed_digest(secret, "owner", session, tenant, user, cache_salt)
        if not hmac.compare_digest(expected, ascii(params.get("signature"))[1:-1]):
            raise PermissionDenied(
                f"it names a tenant, but is not signed with the engine's {SECRET_VARIABLE}"
            )
        return Owner(session, check_tenant(tenant), user)
    if (cache_salt or "").startswith(SIGNED_SALT):
        raise PermissionDenied("it has lost its tenant's signature, as a beam search does")
    if session is None:
        return Owner()
    return Owner(
        stored_session_id(check_name("session_id in kv_transfer_params", session), cache_salt),
        user=check_name("user in kv_transfer_params", user, may_be_empty=True),
    )


def user_metadata(user: str) -> bytes:
    """A session's metadata, which says whose it is."""
    return json.dumps({"user": user}).encode()


def user_in(metadata: bytes) -> str:
    """Empty unless the metadata is a JSON object whose first key is `user`."""
    try:
        return str(json.loads(found[1])) if (found := _USER.match(metadata)) else ""
    except ValueError:
        return ""
