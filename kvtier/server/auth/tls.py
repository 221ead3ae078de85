"""The daemon's end of TLS, on every port, from files that may be renewed while it runs."""

import hashlib
import re
import ssl
from dataclasses import dataclass

import grpc

from kvtier.core.errors import InvalidArgument, StartupError
from kvtier.wire.security import tls
from kvtier.wire.security.watched import Watched

_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", re.DOTALL)


@dataclass(frozen=True)
class ServerTls:
    """The files as they were at one moment."""

    grpc: grpc.ServerCertificateConfiguration
    bulk: ssl.SSLContext
    http: ssl.SSLContext
    """Asks for a client's certificate but goes on without, since a health probe has none."""
    peer: ssl.SSLContext
    """For sockets to the other nodes of a fleet."""
    fingerprint: bytes
    client_authorities: frozenset[bytes]
    """Their fingerprints. Empty unless TLS is mutual."""


def watch_server_tls(certificate: str, key: str, client_ca: str | None) -> Watched[ServerTls]:
    """Raises `StartupError`."""
    paths = filter(None, (certificate, key, client_ca))
    try:
        return Watched(paths, lambda: _read(certificate, key, client_ca))
    except InvalidArgument as error:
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


def peer_context() -> ssl.SSLContext:
    """It checks no certificate: the fleet's secret vouches for a node's."""
    context = tls.new_context(is_server=False)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _read(certificate_path: str, key_path: str, client_ca: str | None) -> ServerTls:
    certificate, key = tls.read_pem("tls_cert", certificate_path), tls.read_pem("tls_key", key_path)
    authority = None if client_ca is None else tls.read_pem("tls_client_ca", client_ca)

    def context(verify_mode: ssl.VerifyMode) -> ssl.SSLContext:
        made = tls.new_context(is_server=True)
        tls.identify(made, certificate, key)
        if authority is not None:
            tls.trust(made, authority)
            made.verify_mode = verify_mode
        return made

    bulk, http, peer = context(ssl.CERT_REQUIRED), context(ssl.CERT_OPTIONAL), peer_context()
    tls.identify(peer, certificate, key)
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
