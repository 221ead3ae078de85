"""Client certificates: whose each is, under mutual TLS without tokens."""

import logging
import weakref
from collections.abc import Mapping, Sequence

from kvtier.core.errors import StartupError
from kvtier.core.namespace import DEFAULT_TENANT
from kvtier.server.auth.tokens import (
    SEPARATOR,
    Caller,
    CallersFile,
    Role,
    parse_caller,
    tenants_of,
    unquote,
)

log = logging.getLogger(__name__)

Names = frozenset[str]
"""A certificate's common name, and its DNS and URI alternative names."""

_GRPC_PROPERTIES = ("x509_common_name", "peer_dns", "peer_uri")


def names_in_grpc(auth_context: Mapping[str, Sequence[bytes]]) -> Names:
    found = (name for key in _GRPC_PROPERTIES for name in auth_context.get(key, ()))
    return frozenset(name.decode(errors="replace") for name in found)


class Certificates:
    def __init__(self, lines: dict[str, tuple[int, Caller]] | None) -> None:
        """`lines` has each name's line number and caller. It is None without a file."""
        self.are_named = lines is not None
        self._lines = lines or {}
        self._removed: set[str] = set()
        """Names that were another tenant's. Their holders must not go on in the default one."""
        self.tenants = tenants_of(caller for _, caller in self._lines.values())
        self._callers: weakref.WeakValueDictionary[Names, Caller] = weakref.WeakValueDictionary()

    def find(self, names: Names) -> Caller:
        """A renewed certificate with the same names is the same caller."""
        if (caller := self._callers.get(names)) is None:
            caller = self._callers[names] = self._new_caller(names)
        return caller

    def replace_with(self, other: "Certificates") -> None:
        """Take the other's names, and revoke each caller whose tenant or role changes."""
        for name, (_, caller) in self._lines.items():
            if name not in other._lines and caller.tenant != DEFAULT_TENANT:
                self._removed.add(name)
                log.warning(
                    "%r has left tls_client_roles, and is shut out until a restart makes it a "
                    "worker of the default tenant; to keep it out, name it with the role none",
                    name,
                )
        self._removed -= other._lines.keys()
        self._lines, self.tenants = other._lines, other.tenants
        for names, caller in list(self._callers.items()):
            if caller != self._new_caller(names):
                del self._callers[names]
                caller.revoke()

    def _new_caller(self, names: Names) -> Caller:
        if lines := [self._lines[name] for name in names if name in self._lines]:
            _, first = min(lines, key=lambda line: line[0])
            return Caller(first.tenant, first.role)
        return Caller(DEFAULT_TENANT, Role.NONE if names & self._removed else Role.WORKER)


def parse_certificates(file: CallersFile) -> Certificates:
    """Each line is `TENANT ROLE NAME`, where the name is the rest of the line."""
    if not file.text.strip():
        raise StartupError(f"{file!r} is empty; add a line TENANT ROLE NAME, or a # comment")
    lines: dict[str, tuple[int, Caller]] = {}
    for number, line in file.lines():
        fields = [unquote(word) for word in SEPARATOR.split(line.strip(), maxsplit=2) if word]
        if not fields or [word.lower() for word in fields] == ["tenant", "role", "name"]:
            continue
        try:
            if len(fields) < 3:
                raise ValueError(f"expected the 3 fields TENANT ROLE NAME, but found {len(fields)}")
            tenant, role, name = fields
            if name in lines:
                raise ValueError(f"its name is also on line {lines[name][0]}; keep one of them")
            lines[name] = number, parse_caller(tenant, role)
        except ValueError as error:
            raise StartupError(f"{file!r}, line {number}: {error}") from None
    return Certificates(lines)
