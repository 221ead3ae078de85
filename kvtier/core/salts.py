"""The id under which a session is stored, and those of the sessions that are deleted with it."""

import hashlib
import re

from kvtier.core.limits import MAX_NAME_CHARACTERS

_SALTED = re.compile(r"salt-[0-9a-f]{32}/")
_DERIVED = re.compile(r"~(shortened|responses)-[0-9a-f]{16}\Z")
# The keys of a JSON object. A user's name is a value, and its quotes are escaped.
_LISTED = re.compile(rb'[{,]"(resp_[0-9a-f]{32})":')

RESPONSES_PREFIX = "responses/"
"""The ids of the gateway's stored responses begin so."""


def salt_prefix(cache_salt: str) -> str:
    """What the stored ids of all sessions with this `cache_salt` begin with."""
    return f"salt-{_sha256(cache_salt)[:32]}/"


def stored_session_id(session_id: str, cache_salt: str | None) -> str:
    """Requests name the same session only if their ids and their salts are both equal."""
    # An id that looks salted goes under the empty salt, and so never reaches another's session.
    if not cache_salt and not _SALTED.match(session_id):
        return session_id
    stored = salt_prefix(cache_salt or "") + session_id
    if len(stored) < MAX_NAME_CHARACTERS:
        return stored
    tail = _sha256(session_id)
    return stored[: MAX_NAME_CHARACTERS - len(tail)] + tail


def shortened_id(stored_id: str) -> str:
    """Where a conversation goes on once the ladder has cut it. It is deleted with the whole one."""
    return _derived(stored_id, "shortened")


def response_list_id(stored_id: str) -> str:
    """The session that lists a conversation's stored responses. They are all deleted with it."""
    return _derived(stored_id, "responses")


def is_derived(session_id: str) -> bool:
    return bool(_DERIVED.search(session_id))


def responses_in(session_id: str, metadata: bytes) -> list[str]:
    """The ids of the sessions that this one lists, if it is a list of responses."""
    if (found := _DERIVED.search(session_id)) and found[1] == "responses":
        return [RESPONSES_PREFIX + one.decode() for one in _LISTED.findall(metadata)]
    return []


def _derived(stored_id: str, kind: str) -> str:
    tail = f"~{kind}-{_sha256(stored_id)[:16]}"
    return stored_id[: MAX_NAME_CHARACTERS - 1 - len(tail)] + tail


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
