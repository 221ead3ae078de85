"""The directory's URL. Any part of it may be a misplaced password, so no message quotes one."""

from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from kvtier.wire.address import TcpAddress

_IS_TLS = {"redis": False, "valkey": False, "rediss": True, "valkeys": True}
_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_DEFAULT_PORT = 6379


@dataclass(frozen=True)
class DirectoryUrl:
    scheme: str
    address: TcpAddress
    database: int
    user: str = field(repr=False)
    password: str = field(repr=False)
    files: dict[str, str] = field(repr=False)
    """Paths, by their names in the query."""

    @property
    def is_tls(self) -> bool:
        return _IS_TLS[self.scheme]

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}{f'/{self.database}' if self.database else ''}"


def parse_url(text: str) -> DirectoryUrl:
    """Raises `ValueError`."""
    try:
        parts = urlsplit(text.strip())
        host, port = parts.hostname or "", parts.port
        host.encode("idna")
        files = dict(parse_qsl(parts.query, keep_blank_values=True, strict_parsing=True))
        database = int(parts.path.removeprefix("/") or "0")
        is_sound = parts.scheme in _IS_TLS and host and port != 0 and 0 <= database < 2**31
    except ValueError:
        is_sound = False
    if not is_sound or parts.fragment:
        raise ValueError(
            "it is not of the form redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or rediss:// for "
            "TLS; in a password, percent-encode / ? # [ ] and %"
        )
    if parts.username and parts.password is None:
        raise ValueError("a password needs a colon before it, as in redis://:PASSWORD@HOST")
    if files.keys() - _FILES:
        raise ValueError(f"its query may set only {', '.join(_FILES)}")
    if files and not _IS_TLS[parts.scheme]:
        raise ValueError("its query names TLS files, which need rediss://")
    if ("ssl_certfile" in files) != ("ssl_keyfile" in files):
        raise ValueError("ssl_certfile and ssl_keyfile go together; give both")
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    address = TcpAddress(host, port or _DEFAULT_PORT)
    return DirectoryUrl(parts.scheme, address, database, user, password, files)
