"""The settings that say who may reach the daemon, and the check that it is guarded."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from typing import Annotated

from pydantic import BeforeValidator, Field

from kvtier.core.errors import InvalidArgument, StartupError
from kvtier.server.auth.access import Access
from kvtier.server.auth.tls import watch_server_tls
from kvtier.server.config.values import Seconds, Section
from kvtier.wire.address import Address, TcpAddress, parse_address
from kvtier.wire.nixl.agent import INSTALL, find_build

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


def _port(value: object) -> object:
    return None if str(value).lower() == "off" else value


AddressList = Annotated[
    str, BeforeValidator(lambda value: ",".join(map(str, parse_addresses(value))))
]
# Left out of a repr, in case one holds a file's contents by mistake.
_File = Annotated[str | None, Field(repr=False)]


class SecuritySettings(Section):
    """Network and security

    The daemon follows changes to the files that these settings name, with no restart.
    """

    http: Annotated[str | None, BeforeValidator(_host_and_port)] = None
    """`HOST:PORT` for the status page, `/metrics` and `/healthz`."""
    bulk_port: Annotated[Annotated[int, Field(ge=0, lt=2**16)] | None, BeforeValidator(_port)] = 0
    """The port that carries remote workers' KV, on each TCP host in `listen`. 0 takes any free
    port. Fix it for a firewall or a container, and publish it under the same number. With `off`, KV
    goes over gRPC, which is slower."""
    nixl: bool = False
    """Moves KV with NIXL, and so over RDMA, to and from peers and trusted workers that have it on
    too. It needs `kvtier[nixl]`. Without an RDMA device, the daemon says so and uses sockets."""
    lease_timeout: Annotated[Seconds, Field(ge=0.1, le=86400)] = 30.0
    """How long a remote worker may stall in a transfer before the daemon takes its pages back."""
    tokens_file: _File = None
    """A file with lines of `TENANT ROLE TOKEN`, divided by spaces, tabs, commas or semicolons. A
    token has 16 to 512 letters, digits and `-._~+/=`, and may be given as `sha256:HEX`. A tenant
    has at most 64 printable bytes. Once this is set, Unix sockets need a token too."""
    tls_cert: _File = None
    """A PEM file with the daemon's certificate and then its chain. It turns on TLS 1.2 or later for
    every TCP port, and needs the system's OpenSSL 3."""
    tls_key: _File = None
    """The certificate's private key, as an unencrypted PEM file."""
    tls_client_ca: _File = None
    """Requires client certificates that an authority in this file has signed. Without `tokens_file`
    or `tls_client_roles`, each holder is a `worker` of the tenant `default`, and may read
    `/metrics`."""
    tls_client_roles: _File = None
    """A file with lines of `TENANT ROLE NAME`, in place of tokens. NAME is a client certificate's
    common name, or one of its DNS or URI alternative names, letter for letter. The first line that
    matches counts, and a fleet's nodes need none. A name that is taken out is a `worker` of
    `default` again, though one of another tenant has no role until the daemon restarts."""
    allow_unauthenticated: bool = False
    """Lets the daemon listen beyond loopback with neither tokens nor client certificates. Anyone
    who connects is then an admin."""
    allow_plaintext_tokens: bool = False
    """Lets the daemon take tokens beyond loopback without TLS, as behind a mesh that encrypts."""
    allow_plaintext_nixl: bool = False
    """Lets a daemon with TLS have `nixl` on. NIXL does not encrypt the KV that it moves."""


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
    _check_nixl(settings)
    access = Access(server_tls, settings.tokens_file, settings.tls_client_roles)
    for address in addresses:
        check_exposure(settings, address, "listen")
    if settings.http is not None:
        check_exposure(settings, parse_address(settings.http), "http")
    return access


def _check_nixl(settings: SecuritySettings) -> None:
    if not settings.nixl:
        return
    if find_build() is None:
        raise StartupError(f"nixl is set, but {INSTALL}")
    if settings.bulk_port is None:
        raise StartupError("nixl needs the bulk socket, to agree on what moves; set bulk_port")
    if settings.tls_cert is not None and not settings.allow_plaintext_nixl:
        raise StartupError(
            "nixl is set, and KV would cross the network unencrypted in spite of tls_cert. Turn "
            "nixl off; or, on an RDMA fabric that you trust, set allow_plaintext_nixl"
        )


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
