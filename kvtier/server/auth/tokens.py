"""Bearer tokens: who a caller is, and what it may do.

Any field of a token file may be a misplaced secret, so no message quotes one.
"""

import asyncio
import enum
import hashlib
import hmac
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kvtier.core.errors import StartupError
from kvtier.core.limits import MAX_TENANT_BYTES
from kvtier.core.namespace import DEFAULT_TENANT
from kvtier.core.text import decode_text
from kvtier.wire.security.credentials import TOKEN, TOKEN_RULE
from kvtier.wire.status import Unauthenticated

log = logging.getLogger(__name__)

_MIN_TOKEN_CHARACTERS = 16
_MAX_FILE_BYTES = 64 * 2**20
_HASH = re.compile(r"sha256:([0-9a-f]{64})", re.IGNORECASE)
_COMMENT = re.compile(r"(?:^|\s)#.*")
_END_OF_LINE = re.compile(r"\r\n|\r|\n")
SEPARATOR = re.compile(r"[\s,;]+")
_COLUMNS = ["tenant", "role", "token"]


class Role(enum.IntEnum):
    """From WORKER on, each may do all that the one before may."""

    NONE = -1
    """Shuts out a certificate, which would otherwise be a worker of the default tenant."""
    MONITOR = 0
    """It may read /metrics, which a worker may not, and nothing else."""
    WORKER = 1
    TRUSTED = 2
    ADMIN = 3


@dataclass(unsafe_hash=True)
class Caller:
    """One for each token or certificate. Callers of one tenant and role are equal."""

    tenant: str
    role: Role
    is_revoked: bool = field(default=False, compare=False)
    """Its token or name is gone, or stands for another tenant or role."""
    streams: set[asyncio.Timeout] = field(default_factory=set, compare=False, repr=False)
    """Its streaming calls, which have no other end."""

    def revoke(self) -> None:
        self.is_revoked = True
        while self.streams:
            self.streams.pop().reschedule(0)


ANYONE = Caller(DEFAULT_TENANT, Role.ADMIN)


def tenants_of(callers: Iterable[Caller]) -> frozenset[str]:
    """Those that have workers."""
    return frozenset(one.tenant for one in callers if one.role in (Role.WORKER, Role.TRUSTED))


class Tokens:
    def __init__(self, callers: dict[bytes, Caller] | None) -> None:
        """`callers` is by the token's SHA-256. With None, everyone is `ANYONE`."""
        self.are_required = callers is not None
        self.tenants = tenants_of((callers or {}).values())
        # A look-up's time then depends only on a keyed hash, which no caller can steer.
        self._key = os.urandom(32)
        self._entries = {
            self._index(digest): (digest, caller) for digest, caller in (callers or {}).items()
        }

    def replace_with(self, other: "Tokens") -> None:
        """Take the other's tokens, and revoke each caller whose line it does not have."""
        entries = {self._index(entry[0]): entry for entry in other._entries.values()}
        for index, entry in self._entries.items():
            if entries.get(index) == entry:
                entries[index] = entry
            else:
                entry[1].revoke()
        self._entries, self.tenants = entries, other.tenants

    def _index(self, digest: bytes) -> bytes:
        return hashlib.blake2s(digest, key=self._key).digest()

    def find(self, token: bytes) -> Caller | None:
        if not self.are_required:
            return ANYONE
        digest = hashlib.sha256(token).digest()
        known, caller = self._entries.get(self._index(digest), (b"", None))
        return caller if hmac.compare_digest(known, digest) else None

    def authenticate(self, authorization: str) -> Caller:
        """The caller behind an Authorization header. Raises `Unauthenticated`."""
        scheme, _, token = authorization.partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        if caller := self.find(token.encode(errors="replace")):
            return caller
        raise Unauthenticated(
            "the daemon does not know this token; check it against the daemon's tokens_file"
            if token
            else "the daemon needs a bearer token; pass token=, or set KVTIER_TOKEN"
        )


@dataclass(frozen=True)
class CallersFile:
    """The text of `tokens_file` or `tls_client_roles`."""

    setting: str
    path: Path
    text: str
    is_public: bool

    def __repr__(self) -> str:
        return f"{self.setting} ({self.path})"

    def lines(self) -> Iterator[tuple[int, str]]:
        """With their numbers, and without comments."""
        for number, line in enumerate(_END_OF_LINE.split(self.text), start=1):
            yield number, _COMMENT.sub("", line)

    def check_whole(self, earlier: "CallersFile") -> None:
        """Half a token is a token too, so a file that ends in one would parse."""
        unended = _END_OF_LINE.split(self.text)[-1]
        if not unended or _COMMENT.search(unended):
            return
        last, known = SEPARATOR.split(unended)[-1], set(SEPARATOR.split(earlier.text))
        if last and last not in known and any(word.startswith(last) for word in known):
            raise StartupError(f"{self!r} seems cut short; if it is whole, end its last line")


def read_callers_file(setting: str, name: str) -> CallersFile:
    path = Path(os.path.expanduser(name))
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
            is_public = bool(os.fstat(file.fileno()).st_mode & 0o004)
    except OSError as error:
        # The setting may hold a token, or the file's lines, in place of a path.
        is_path = path.parent.is_dir() and (len(path.parts) > 1 or bool(path.suffix))
        shown = f" ({path})" if is_path and not re.search(r"\s", path.name) else ""
        raise StartupError(
            f"can't read {setting}{shown}: {error.strerror}; expected the path of a file"
        ) from None
    if len(data) > _MAX_FILE_BYTES:
        raise StartupError(f"{setting} ({path}) is over {_MAX_FILE_BYTES} bytes")
    try:
        text = decode_text(data)
    except UnicodeError:
        raise StartupError(f"{setting} ({path}) is not UTF-8 text; save it as that") from None
    return CallersFile(setting, path, text, is_public)


def parse_tokens(file: CallersFile) -> Tokens:
    """Each line is `TENANT ROLE TOKEN`, where the token may be given as `sha256:HEX`."""
    callers: dict[bytes, Caller] = {}
    lines: dict[bytes, int] = {}
    has_plain_token = False
    for number, line in file.lines():
        fields = [unquote(word) for word in SEPARATOR.split(line) if word]
        if not fields or [word.lower() for word in fields] == _COLUMNS:
            continue
        try:
            digest, caller = _parse(fields)
            if digest in lines:
                raise ValueError(f"its token is also on line {lines[digest]}; keep one of them")
        except ValueError as error:
            raise StartupError(f"{file!r}, line {number}: {error}") from None
        callers[digest], lines[digest] = caller, number
        has_plain_token |= not _HASH.fullmatch(fields[2])
    if not callers:
        raise StartupError(f"{file!r} has no tokens; add a line TENANT ROLE TOKEN")
    if file.is_public and has_plain_token:
        log.warning("every user can read %r; chmod o-r it, or store hashes", file)
    return Tokens(callers)


def unquote(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] in "\"'" else word


def parse_caller(tenant: str, role: str) -> Caller:
    """From a line's first two fields. Raises `ValueError`."""
    if role.upper() not in Role.__members__:
        raise ValueError(
            "the second field must be the role: worker, trusted, admin, monitor or none"
        )
    if not tenant.isprintable() or not 0 < len(tenant.encode()) <= MAX_TENANT_BYTES:
        raise ValueError(
            f"the first field must be the tenant: 1 to {MAX_TENANT_BYTES} bytes, all printable"
        )
    return Caller(tenant, Role[role.upper()])


def _parse(fields: list[str]) -> tuple[bytes, Caller]:
    if len(fields) != len(_COLUMNS):
        raise ValueError(f"expected the 3 fields TENANT ROLE TOKEN, but found {len(fields)}")
    tenant, role, token = fields
    caller = parse_caller(tenant, role)
    if match := _HASH.fullmatch(token):
        digest = bytes.fromhex(match[1])
        if digest in (hashlib.sha256(nothing).digest() for nothing in (b"", b"\n")):
            raise ValueError("this is the hash of an empty token; was its variable set?")
        return digest, caller
    if token.lower().startswith("sha256:"):
        raise ValueError("sha256: must be followed by 64 hex digits")
    if not TOKEN.fullmatch(token) or len(token) < _MIN_TOKEN_CHARACTERS:
        raise ValueError(
            f"the third field must be the token: at least {_MIN_TOKEN_CHARACTERS} and "
            f"{TOKEN_RULE}; `openssl rand -hex 32` makes one"
        )
    return hashlib.sha256(token.encode()).digest(), caller
