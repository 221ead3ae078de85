"""The settings that say who may reach the daemon, and the check that it is guarded."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field

from kvtier.core.errors import InvalidArgument, StartupError
from kvtier.core.units import parse_duration
from kvtier.server.auth.access import Access
from kvtier.server.auth.tls import watch_server_tls
from kvtier.wire.address import Address, TcpAddress, parse_address

# A socket's path may hold a comma, so only one that another address follows divides the list.
_BETWEEN_ADDRESSES = re.compile(r"\s*,\s*(?=unix:|[^,/\s]+:\d+\s*(?:,|$))")


def parse_addresses(value: object) -> list[Address]:
    texts = _BETWEEN_ADDRESSES.split(value) if isinstance(value, str) else value
    if not isinstance(texts, list) or not texts:
        raise InvalidArgument(f"{value!r} is neither an address nor a list of them")
    return list(dict.fromkeys(map(parse_address, texts)))


def _host_and_port(value: object) -> str | None:
    if value is None:
        return None
    try:
        if isinstance(address := parse_address(value), TcpAddress):
            return str(address)
    except InvalidArgument:
        pass
    raise ValueError(f"{value!r} is not HOST:PORT, such as 127.0.0.1:9090")


def _duration(value: object) -> object:
    return value if type(value) in (int, float) else parse_duration(str(value))


def _port(value: object) -> object:
    return None if str(value).lower() == "off" else value


AddressList = Annotated[
    str, BeforeValidator(lambda value: ",".join(map(str, parse_addresses(value))))
]
# Left out of a repr, in case one holds a file's contents by mistake.
_File = Annotated[str | None, Field(repr=False)]


class SecuritySettings(BaseModel):
    """docs/security.md describes each key."""

    http: Annotated[str | None, BeforeValidator(_host_and_port)] = None
    bulk_port: Annotated[Annotated[int, Field(ge=0, lt=2**16)] | None, BeforeValidator(_port)] = 0
    lease_timeout: Annotated[float, BeforeValidator(_duration), Field(ge=0.1, le=86400)] = 30.0
    tokens_file: _File = None
    tls_cert: _File = None
    tls_key: _File = None
    tls_client_ca: _File = None
    tls_client_roles: _File = None
    allow_unauthenticated: bool = False
    allow_plaintext_tokens: bool = False


def load_security(settings: SecuritySettings, addresses: Iterable[Address]) -> Access:
    """Raises `StartupError`."""
    server_tls = None
    if settings.tls_cert is not None and settings.tls_key is not None:
        server_tls = watch_server_tls(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    elif (settings.tls_cert, settings.tls_key, settings.tls_client_ca) != (None, None, None):
        raise StartupError("TLS needs both tls_cert and tls_key; set what is missing")
    if settings.tls_client_roles is not None:
        if settings.tls_client_ca is None:
            raise StartupError("tls_client_roles names clients' certificates; set tls_client_ca")
        if settings.tokens_file is not None:
            raise StartupError(
                "with tokens_file, a token names its caller; set only it or tls_client_roles"
            )
    access = Access(server_tls, settings.tokens_file, settings.tls_client_roles)
    for address in addresses:
        check_exposure(settings, address, "listen")
    if settings.http is not None:
        check_exposure(settings, parse_address(settings.http), "http")
    return access


def check_exposure(settings: SecuritySettings, address: Address, setting: str) -> None:
    """Refuse an address that other hosts can reach, unless it is guarded or that was asked for."""
    if not isinstance(address, TcpAddress) or all(map(_is_loopback, resolve(address, setting))):
        return
    exposed = f"{setting} is {address}, which other hosts can reach"
    if settings.tokens_file is None:
        if settings.tls_client_ca is None and not settings.allow_unauthenticated:
            raise StartupError(
                f"{exposed}, and anyone who connects would be an admin. Set --tokens-file or "
                "--tls-client-ca; or, on a network that you trust, --allow-unauthenticated"
            )
    elif settings.tls_cert is None and not settings.allow_plaintext_tokens:
        raise StartupError(
            f"{exposed}, and tokens would cross the network unencrypted. Set --tls-cert and "
            "--tls-key; or, where the network itself encrypts, --allow-plaintext-tokens"
        )


def resolve(address: TcpAddress, setting: str) -> list[str]:
    """The host's IP addresses."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"can't listen on {address}: {error}; change {setting}") from None
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def _is_loopback(text: str) -> bool:
    ip = ipaddress.ip_address(text)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback
