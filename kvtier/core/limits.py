"""Limits on what a caller may send. The client and the daemon both check them."""

from numbers import Real

from kvtier.core.errors import InvalidArgument

MAX_TOKENS = 2**24
MAX_CHUNKS = 2**16
MAX_TOKEN_ID = 2**32 - 1
MAX_NAME_CHARACTERS = 1024
MAX_TENANT_BYTES = 64
MAX_METADATA_BYTES = 16 * 2**20
MAX_RANKS = 1024
MAX_WAIT_SECONDS = 600.0
"""For a decoder's wait for its prefiller."""
MAX_STEP_JOBS = 64
MAX_DESCRIBED_CHUNKS = 256
MAX_MEDIA = 2**16
MAX_MEDIA_HASH_BYTES = 128
MAX_OUTCOMES = 256
MAX_OUTCOME_PAGES = 512
MAX_KEY_PARTS = 32
MAX_KEY_PART_CHARACTERS = 256
# Of a prompt that is kept only to explain a miss.
MAX_REMEMBERED_TOKENS = 2**18
# Holds a request that is at all of these limits at once.
MAX_MESSAGE_BYTES = 96 * 2**20
# What is parsed of a worker's request, which is all but the ids of a long prompt.
MAX_PARSED_BYTES = 32 * 2**20
MAX_MESSAGE_LIST_BYTES = 12 * 2**20
MAX_MESSAGE_ITEMS = 2**18
# Far from where a uint64 ends, so that a history at this version can still be saved to.
MAX_IMPORTED_VERSION = 2**62
# Centuries away, and less than any time of today in milliseconds.
MAX_UNIX_TIME = 1e11


def check_name(what: str, value: object, *, may_be_empty: bool = False) -> str:
    """Return `value` if it can serve as a session id or another name."""
    if not isinstance(value, str):
        raise InvalidArgument(f"{what} must be a str, not {type(value).__name__}")
    if not value and not may_be_empty:
        raise InvalidArgument(f"{what} must not be empty")
    if len(value) > MAX_NAME_CHARACTERS:
        raise InvalidArgument(
            f"{what} has {len(value)} characters; the limit is {MAX_NAME_CHARACTERS}"
        )
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{what} {value!r} is not valid Unicode") from None
    return value


def check_tenant(value: object) -> str:
    tenant = check_name("tenant", value)
    if len(tenant.encode()) > MAX_TENANT_BYTES or "\0" in tenant:
        raise InvalidArgument(f"tenant {tenant!r} has a NUL, or more than {MAX_TENANT_BYTES} bytes")
    return tenant


def check_count(what: str, value: object, low: int = 0, high: int = 2**63 - 1) -> int:
    """Return `value` as an int if it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidArgument(f"{what} must be an integer, not {value!r:.80}")
    try:
        number: int = value.__index__()
    except TypeError:
        raise InvalidArgument(f"{what} must be an integer, not {value!r:.80}") from None
    if number < low:
        raise InvalidArgument(f"{what} must be at least {low}, not {number}")
    if number > high:
        raise InvalidArgument(f"{what} must be at most {high}, not {number}")
    return number


def check_number(what: str, value: object, *, may_be_zero: bool = True, high: float = 1e9) -> float:
    """Return `value` as a float if it is a number from 0 to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InvalidArgument(f"{what} must be a number, not {value!r:.80}")
    # An int may be too large to be a float.
    if value < 0 or not value <= high or not (value or may_be_zero):
        least = "0 or more" if may_be_zero else "more than 0"
        raise InvalidArgument(f"{what} must be {least}, and at most {high:g}, not {value}")
    return float(value)


def check_token_count(count: int) -> None:
    if count > MAX_TOKENS:
        raise InvalidArgument(f"tokens has {count} ids; the limit is {MAX_TOKENS}")


def check_metadata(value: object) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise InvalidArgument(f"metadata must be bytes, not {type(value).__name__}")
    if (size_bytes := memoryview(value).nbytes) > MAX_METADATA_BYTES:
        raise InvalidArgument(f"metadata has {size_bytes} bytes; the limit is {MAX_METADATA_BYTES}")
    return bytes(value)
