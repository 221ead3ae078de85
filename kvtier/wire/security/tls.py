"""Reads and checks TLS files, for both ends. No message quotes what a file holds.

The bulk socket uses the system's OpenSSL 3, loaded at first use, so that the system's security
updates apply. Between two kvtier processes the cipher is AES-128-GCM under TLS 1.3, and each
direction takes a new key every 16 GiB. No session is resumed or renegotiated.
"""

import contextlib
import os
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvtier import memfd
from kvtier._sockets import TlsContext as TlsContext
from kvtier._sockets import TlsError as TlsError
from kvtier.core.errors import InvalidArgument

_MAX_FILE_BYTES = 16 * 2**20
_MAX_PATH_CHARACTERS = 1024
_NOT_YET_VALID, _EXPIRED = 9, 10
# RFC 8446 allows an AES-GCM key about 360 GiB, which one socket can carry in minutes.
_REKEY_BYTES = 16 * 2**30


class PemFile(NamedTuple):
    setting: str
    path: Path
    data: bytes

    def __repr__(self) -> str:
        return f"{self.setting} ({self.path})"


def pem_path(setting: str, given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InvalidArgument(f"{setting} must be a path, not {type(given).__name__}")
    name = os.fspath(given)
    if "-----" in name or not name.isprintable() or len(name) > _MAX_PATH_CHARACTERS:
        raise InvalidArgument(f"{setting} must be the path of a PEM file, not its contents")
    return Path(os.path.expanduser(name)).absolute()


def read_pem(setting: str, given: object) -> PemFile:
    path = pem_path(setting, given)
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise InvalidArgument(f"can't read {setting} ({path}): {error.strerror}") from None
    return PemFile(setting, path, data)


class Identity(NamedTuple):
    certificate: PemFile
    key: PemFile


def socket_context(
    *,
    is_server: bool,
    identity: Identity | None = None,
    authorities: PemFile | None = None,
    admits_anonymous: bool = False,
    rekey_bytes: int = _REKEY_BYTES,
) -> TlsContext:
    """For the socket layer, from files that have been checked. Raises `OSError`.

    Without authorities, it checks no certificate of the other end.
    """
    with contextlib.ExitStack() as copies:
        certificate, key, trusted = (
            copies.enter_context(_copy_of(file)) if file else ""
            for file in (*(identity or (None, None)), authorities)
        )
        return TlsContext(is_server, certificate, key, trusted, admits_anonymous, rekey_bytes)


def check_authorities(certificates: PemFile) -> None:
    _verifier(certificates)


def _verifier(certificates: PemFile) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(cadata=_ascii(certificates).decode())
    except (ssl.SSLError, ValueError):
        raise InvalidArgument(
            f"{certificates!r} holds no readable certificate; expected PEM, which starts with "
            "-----BEGIN CERTIFICATE-----"
        ) from None
    return context


def check_identity(certificate: PemFile, key: PemFile) -> Identity:
    """The certificate must be in date, and belong to the key."""
    verifier, presenter = _verifier(certificate), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    def refuse_password() -> str:
        raise InvalidArgument(f"{key!r} is encrypted; decrypt it with `openssl pkey`")

    try:
        with _copy_of(certificate) as certificate_path, _copy_of(key) as key_path:
            presenter.load_cert_chain(certificate_path, key_path, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise InvalidArgument(
                f"{key!r} is not the key of the first certificate in {certificate!r}"
            ) from None
        if error.reason and error.reason.endswith(("TOO_SMALL", "TOO_WEAK")):
            raise InvalidArgument(f"{certificate!r} is too weak ({error.reason})") from None
        raise InvalidArgument(
            f"{key!r} holds no readable private key; expected PEM, with a PRIVATE KEY block"
        ) from None
    if problem := _date_problem(presenter, verifier):
        raise InvalidArgument(f"{certificate!r}: {problem}; renew it, or check this host's clock")
    return Identity(certificate, key)


def _ascii(file: PemFile) -> bytes:
    """Without byte order marks, which files that were joined have in their middle too."""
    return file.data.decode("ascii", errors="ignore").encode()


@contextlib.contextmanager
def _copy_of(file: PemFile) -> Iterator[str]:
    """OpenSSL takes a path, and the file may have been replaced since it was read."""
    with open(memfd.create("kvtier-pem"), "wb") as copy:
        copy.write(_ascii(file))
        copy.flush()
        yield f"/proc/self/fd/{copy.fileno()}"


def _date_problem(presenter: ssl.SSLContext, verifier: ssl.SSLContext) -> str | None:
    """The ssl module shows a certificate's dates only in a handshake, so hold one in memory."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = verifier.wrap_bio(down, up), presenter.wrap_bio(up, down, server_side=True)
    try:
        for end in (client, server, client):
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLCertVerificationError as error:
        if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
            return error.verify_message
    except ssl.SSLError as error:
        return f"it can't be used in a handshake ({error.reason})"
    return None
