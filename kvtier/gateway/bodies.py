"""A request's JSON, its limits, and what it costs to parse."""

import itertools
import json
from collections.abc import Callable

from aiohttp import web

from kvtier.gateway.apis.base import Json
from kvtier.gateway.errors import Refusal, invalid

MAX_BODY_BYTES = 32 * 2**20
# A body's cost goes by these, more than by its bytes.
_MAX_OBJECTS = 2**16
_MAX_VALUES = 2**21
_LIGHT_BYTES = 4 * 2**20
_BYTES_PER_VALUE = 128
_BYTES_PER_OBJECT = 512


def is_light(data: bytes) -> bool:
    """Whether all work on this JSON takes no more than some tens of milliseconds."""
    # A zero is of UTF-16 or 32, in which the quotes below need not be quotes.
    if len(data) > _LIGHT_BYTES or b"\0" in data:
        return False
    if len(data) + _weight(data) <= _LIGHT_BYTES:
        return True
    # An agent's prompt has much punctuation, but within strings, where it costs nothing.
    most = _LIGHT_BYTES // _BYTES_PER_VALUE * 4
    parts = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', most)
    return len(parts) <= most and len(data) + _weight(b"".join(parts[::2])) <= _LIGHT_BYTES


async def read_body(http: web.Request, weigh: Callable[[bytes], None]) -> Json:
    """`weigh` sees it first, and may raise."""
    objects = itertools.count(1)

    def counted(found: Json) -> Json:
        if next(objects) > _MAX_OBJECTS:
            raise _too_large(f"{_MAX_OBJECTS} JSON objects")
        return found

    try:
        weigh(data := await http.read())
        if _values_in(data) > _MAX_VALUES:
            raise _too_large(f"{_MAX_VALUES} commas and opening brackets")
        body = json.loads(data, object_hook=counted)
    except web.HTTPRequestEntityTooLarge:
        raise _too_large(f"{MAX_BODY_BYTES} bytes") from None
    except web.RequestPayloadError:
        raise invalid("the body is not encoded as its headers say") from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise invalid("the body must be a JSON object")
    return body


def _weight(data: bytes) -> int:
    """The bytes of text that would cost as much as its values and objects."""
    return _BYTES_PER_VALUE * _values_in(data) + _BYTES_PER_OBJECT * data.count(b"{")


def _values_in(data: bytes) -> int:
    return data.count(b",") + data.count(b"[")


def _too_large(limit: str) -> Refusal:
    return Refusal(413, "too_large", f"the body has over {limit}")
