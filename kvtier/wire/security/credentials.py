"""What a caller shows to the daemon, and what it asks the daemon to show."""

import os
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import grpc

from kvtier._sockets import TlsContext
from kvtier.core.errors import InvalidArgument
from kvtier.core.text import decode_text
from kvtier.wire.security import tls
from kvtier.wire.security.watched import Watched

MAX_TOKEN_BYTES = 512
# What RFC 6750 allows in a bearer token.
TOKEN = re.compile(rf"[A-Za-z0-9._~+/=-]{{1,{MAX_TOKEN_BYTES}}}")
TOKEN_RULE = f"at most {MAX_TOKEN_BYTES} letters, digits and - . _ ~ + / ="

File = str | os.PathLike[str]


@dataclass(frozen=True)
class ClientTls:
    """The TLS files as they were at one moment."""

    authority: tls.PemFile
    identity: tls.Identity | None
    # Before Python 3.12, `cached_property` takes a lock, which a fork could leave held.
    _made: list[TlsContext] = field(default_factory=list, init=False, repr=False, compare=False)

    @property
    def context(self) -> TlsContext:
        """Raises `OSError` on a host without OpenSSL 3, where gRPC's own TLS still works."""
        if not self._made:
            self._made.append(
                tls.socket_context(
                    is_server=False, identity=self.identity, authorities=self.authority
                )
            )
        return self._made[0]

    def for_grpc(self) -> grpc.ChannelCredentials:
        certificate, key = (file.data for file in self.identity) if self.identity else (None, None)
        return grpc.ssl_channel_credentials(self.authority.data, key, certificate)


class Credentials:
    """They follow their files, so ask for a value at each use."""

    def __init__(
        self, token: str | Watched[str] = "", tls: Watched[ClientTls] | None = None
    ) -> None:
        self._token = token
        self._tls = tls

    @property
    def token(self) -> str:
        return self._token if isinstance(self._token, str) else self._token.recent()

    @property
    def metadata(self) -> tuple[tuple[str, str], ...] | None:
        """For a gRPC call."""
        return (("authorization", f"Bearer {token}"),) if (token := self.token) else None

    @property
    def tls(self) -> ClientTls | None:
        """For TCP, since file modes guard a Unix socket. One object until the files change."""
        return self._tls.recent() if self._tls else None

    def tls_to_connect(self) -> ClientTls | None:
        """The same, with no delay: for a new connection."""
        if self._tls is not None:
            self._tls.poll()
        return self.tls


NO_CREDENTIALS = Credentials()


def find_credentials(
    token: str | None = None,
    tls_ca: File | None = None,
    tls_client_cert: File | None = None,
    tls_client_key: File | None = None,
) -> Credentials:
    """Each is what was given, or else its KVTIER_* variable. An empty string means none."""
    found = _find_token(token)
    authority = _path("tls_ca", tls_ca)
    certificate = _path("tls_client_cert", tls_client_cert)
    key = _path("tls_client_key", tls_client_key)
    if (certificate is None) != (key is None):
        raise InvalidArgument("tls_client_cert and tls_client_key go together; give both")
    if authority is None:
        if certificate is not None:
            raise InvalidArgument("tls_client_cert needs tls_ca, to check the daemon against")
        return Credentials(found)
    paths = filter(None, (authority, certificate, key))
    return Credentials(found, Watched(paths, partial(_read_tls, authority, certificate, key)))


def _find_token(token: str | None) -> str | Watched[str]:
    found = _given("token", token)
    if token is None and not found and (name := os.environ.get("KVTIER_TOKEN_PATH")):
        path = Path(os.path.expanduser(name)).absolute()
        return Watched([path], partial(_read_token, path))
    if not isinstance(found, str):
        raise InvalidArgument(f"token must be a str, not {type(found).__name__}")
    if (found := found.strip()) and not TOKEN.fullmatch(found):
        raise InvalidArgument(f"token must be {TOKEN_RULE}; give the token itself, not its hash")
    return found


def _read_token(path: Path) -> str:
    """No message shows the path, which may be a misplaced token."""
    try:
        with path.open("rb") as file:
            token = decode_text(file.read(8 * MAX_TOKEN_BYTES)).strip()
    except OSError as error:
        raise InvalidArgument(f"can't read KVTIER_TOKEN_PATH's file: {error.strerror}") from None
    except UnicodeError:
        raise InvalidArgument(
            "KVTIER_TOKEN_PATH's file is not UTF-8 text; save it as that"
        ) from None
    if not TOKEN.fullmatch(token):
        raise InvalidArgument(f"KVTIER_TOKEN_PATH's file must hold one token: {TOKEN_RULE}")
    return token


def _read_tls(authority: Path, certificate: Path | None, key: Path | None) -> ClientTls:
    tls.check_authorities(trusted := tls.read_pem("tls_ca", authority))
    if certificate is None or key is None:
        return ClientTls(trusted, None)
    shown = tls.read_pem("tls_client_cert", certificate), tls.read_pem("tls_client_key", key)
    return ClientTls(trusted, tls.check_identity(*shown))


def _given(name: str, value: object) -> object:
    return os.environ.get(f"KVTIER_{name.upper()}", "") if value is None else value


def _path(name: str, value: object) -> Path | None:
    found = _given(name, value)
    return None if found == "" else tls.pem_path(name, found)
