"""The daemon's end of TLS, on every port, from files that may be renewed while it runs."""

import hashlib
import re
import ssl
from dataclasses import dataclass
from functools import partial

import grpc

from kvtier.core.errors import InvalidArgument, StartupError
from kvtier.wire.security import tls
from kvtier.wire.security.tls import TlsContext
from kvtier.wire.security.watched import Watched

_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", re.DOTALL)


@dataclass(frozen=True)
class ServerTls:
    """The files as they were at one moment."""

    grpc: grpc.ServerCertificateConfiguration
    bulk: TlsContext
    http: TlsContext
    """Asks for a client's certificate but goes on without, since a health probe has none."""
    peer: TlsContext
    """For sockets to other nodes. It checks no certificate: the fleet's secret vouches for one."""
    fingerprint: bytes
    client_authorities: frozenset[bytes]
    """Their fingerprints. Empty unless TLS is mutual."""


def watch_server_tls(certificate: str, key: str, client_ca: str | None) -> Watched[ServerTls]:
    """Raises `StartupError`."""
    paths = filter(None, (certificate, key, client_ca))
    try:
        return Watched(paths, lambda: _read(certificate, key, client_ca))
    except (InvalidArgument, OSError) as error:
        raise StartupError(str(error)) from None


def grpc_credentials(files: Watched[ServerTls]) -> grpc.ServerCredentials:
    """For one port, since gRPC keeps what it has fetched by port."""
    given = files.value

    def fetch() -> grpc.ServerCertificateConfiguration | None:
        """Called on gRPC's threads, before each handshake. None means no change."""
        nonlocal given
        before, given = given, files.value
        return None if given is before else given.grpc

    is_mutual = bool(given.client_authorities)
    return grpc.dynamic_ssl_server_credentials(given.grpc, fetch, is_mutual)  # type: ignore[arg-type]


def _read(certificate_path: str, key_path: str, client_ca: str | None) -> ServerTls:
    certificate, key = tls.read_pem("tls_cert", certificate_path), tls.read_pem("tls_key", key_path)
    authority = None if client_ca is None else tls.read_pem("tls_client_ca", client_ca)
    identity = tls.check_identity(certificate, key)
    if authority is not None:
        tls.check_authorities(authority)
    serving = partial(tls.socket_context, is_server=True, identity=identity, authorities=authority)
    bulk, http = serving(), serving(admits_anonymous=True)
    peer = tls.socket_context(is_server=False, identity=identity)
    for_grpc = grpc.ssl_server_certificate_configuration(
        [(key.data, certificate.data)], authority.data if authority else None
    )
    authorities = frozenset(_fingerprints(authority) if authority else ())
    return ServerTls(for_grpc, bulk, http, peer, _fingerprints(certificate)[0], authorities)


def _fingerprints(file: tls.PemFile) -> list[bytes]:
    """The SHA-256 of each certificate in it. There is at least one."""
    try:
        blocks = _CERTIFICATE.findall(file.data.decode("ascii", errors="ignore"))
        if found := [hashlib.sha256(ssl.PEM_cert_to_DER_cert(one)).digest() for one in blocks]:
            return found
    except ValueError:
        pass
    raise InvalidArgument(f"{file!r} must hold PEM blocks that start with {ssl.PEM_HEADER}")
