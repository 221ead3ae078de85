"""kvtier's errors as gRPC statuses, and back."""

import re
from typing import NamedTuple

import grpc

from kvtier.core import errors

_RETRY_AFTER = "kvtier-retry-after"


class Status(NamedTuple):
    """How a call failed."""

    code: grpc.StatusCode
    details: str
    metadata: dict[str, str | bytes]


class Stale(errors.Unavailable):
    """The call built on a connection or lineage that the daemon does not know. It did nothing."""


class Unauthenticated(errors.PermissionDenied):
    """The call has no token that the daemon knows."""


_CODES: dict[type[errors.Error], grpc.StatusCode] = {
    errors.InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    errors.SessionNotFound: grpc.StatusCode.NOT_FOUND,
    errors.Conflict: grpc.StatusCode.ABORTED,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.PermissionDenied: grpc.StatusCode.PERMISSION_DENIED,
    Stale: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.Error: grpc.StatusCode.DATA_LOSS,
}
_KINDS = {code: kind for kind, code in _CODES.items()} | {
    grpc.StatusCode.UNAUTHENTICATED: errors.PermissionDenied
}
CODES_BY_NUMBER = {code.value[0]: code for code in grpc.StatusCode}
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
# A status travels in a header, and gRPC drops headers of more than 8 KiB.
_MAX_MESSAGE_CHARACTERS = 500


def to_status(error: errors.Error) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str], ...]]:
    """The code, message and trailing metadata that stand for `error`."""
    code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
    message = str(error)
    if len(message) > _MAX_MESSAGE_CHARACTERS:
        half = _MAX_MESSAGE_CHARACTERS // 2
        message = f"{message[:half]}...{message[-half:]}"
    return code, message, ((_RETRY_AFTER, str(getattr(error, "retry_after", 0))),)


def status_of(number: int, details: str, retry_seconds: float) -> Status:
    """What the daemon has answered on a call socket."""
    code = CODES_BY_NUMBER.get(number, grpc.StatusCode.UNKNOWN)
    return Status(code, details, {_RETRY_AFTER: str(retry_seconds)})


def too_late(address: object) -> errors.Unavailable:
    return errors.Unavailable(f"the kvtier daemon at {address} did not answer in time")


def is_lost(failure: Status) -> bool:
    """Whether the connection failed, as opposed to the daemon answering with an error."""
    return failure.code in _LOST and _RETRY_AFTER not in failure.metadata


def from_status(failure: Status, address: object, advice: str = "") -> errors.Error:
    """`advice` is what else to check, if the address accepts a socket and then drops it."""
    code, details, metadata = failure
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return too_late(address)
    if is_lost(failure):
        if re.search("certificate.verify|verification check|peer name", details, re.IGNORECASE):
            return errors.Unavailable(
                f"the certificate of {address} was refused; check tls_ca, and that the "
                f"certificate is in date and names this host ({details})"
            )
        advice = "" if "refused" in details else advice
        return errors.Unavailable(
            f"no kvtier daemon answers at {address}; is `kvtier serve` running? {advice}({details})"
        )
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return errors.Overloaded(details, float(metadata.get(_RETRY_AFTER) or 1.0))
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return errors.Unavailable(
            f"the server at {address} does not know this call; if it is a kvtier daemon, it is "
            "older than this client, so upgrade it"
        )
    if code in _KINDS:
        return _KINDS[code](details)
    return errors.Unavailable(f"the kvtier daemon at {address} failed: {code.name}: {details}")
