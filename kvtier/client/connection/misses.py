"""Rules a hit out without a call, by the daemon's filter of the chunks and sessions that it has."""

import contextlib
import math
import threading
import time
from functools import partial
from typing import NamedTuple

from kvtier.core.errors import Error
from kvtier.core.limits import MAX_CHUNKS
from kvtier.core.presence import presence_key
from kvtier.core.prompt import Prompt
from kvtier.core.spec import ModelSpec
from kvtier.core.tails import Tail
from kvtier.threads.primitives import start_thread
from kvtier.wire.address import UnixAddress
from kvtier.wire.deadline import Deadline
from kvtier.wire.filter_socket import FilterSocket
from kvtier.wire.filter_socket import Spared as Spared
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.v1 import cache_pb2 as pb

_RENEW_SECONDS = 1.0
_RETRY_SECONDS = 10.0


class FilterLink:
    """A client's one filter socket, which is opened again after the daemon has closed it."""

    def __init__(self, channel: Channel, is_wanted: bool) -> None:
        self.channel = channel
        self.is_wanted = is_wanted and isinstance(channel.address, UnixAddress)
        self.socket: FilterSocket | None = None

    def connect(self, deadline: Deadline) -> FilterSocket:
        """Raises `OSError` or `Error`. A socket closes when its last user drops it."""
        address, token, socket = self.channel.address, self.channel.credentials.token, self.socket
        assert isinstance(address, UnixAddress)
        if socket is None or socket.is_closed or socket.token != token:
            socket = self.socket = FilterSocket(address, token, deadline)
            if not self.is_wanted:
                self.close()
        return socket

    def close(self) -> None:
        self.is_wanted, self.socket = False, None


class _Names(NamedTuple):
    """What the daemon made of a binding while one socket was open."""

    opening: object
    tenant: str
    namespace_key: bytes


class SureMisses:
    """For one binding."""

    def __init__(self, link: FilterLink, binding: pb.Binding, spec: ModelSpec) -> None:
        self._link = link
        self._binding = binding
        self._spec = spec
        self._names = _Names(None, "", b"")
        self._retry_at = -math.inf

    def covers(
        self, spared: Spared, session_id: str | None, prompt: Prompt, start: int, end: int
    ) -> bool:
        """Whether no chunk that touches `start..end` is stored, and the session has no history.

        If so, the daemon is told of the call that this spares. It never waits.
        """
        socket, names, size = self._link.socket, self._names, self._spec.chunk_tokens
        token = self._link.channel.credentials.token
        if socket is None or socket.opening is not names.opening or socket.token != token:
            self._renew_later()
            return False
        if len(prompt) > MAX_CHUNKS * size:  # The daemon says what is wrong with that.
            return False
        may_hold_any = socket.filter.may_hold_any
        if session_id is not None and may_hold_any([presence_key(names.tenant, session_id)]):
            return False
        keys: list[bytes] = []
        # A hit nearly always shows in the first chunk, and then the others are not hashed.
        for until in (start + 1, end):
            hashed_tokens = min(until + -until % size, len(prompt))
            prompt.extend_keys(keys, names.namespace_key, size, hashed_tokens)
            if may_hold_any(keys[start // size :]):
                return False
        if start < end:
            parent = keys[start // size - 1] if start >= size else names.namespace_key
            if may_hold_any(Tail(prompt, self._spec, parent, start - start % size).keys_at(start)):
                return False
        if socket.report(spared, max(0, end - start)):
            return True
        if socket.is_closed:
            self._renew_later()
        return False

    def renew(self, deadline: Deadline) -> None:
        """The socket comes first: its end then tells of any change to the daemon's answer."""
        if not self._link.is_wanted:
            return
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        with contextlib.suppress(OSError, Error):
            socket = self._link.connect(deadline)
            request = pb.BindRequest(spec=self._binding.spec, tenant=self._binding.tenant)
            bound = self._link.channel.call(request, pb.BindResponse, deadline)
            # Under a retired epoch every call is made, and its answer says so.
            if bound.namespace_key and bound.epoch == self._binding.epoch:
                self._names = _Names(socket.opening, bound.tenant, bound.namespace_key)
                self._retry_at = -math.inf

    def _renew_later(self) -> None:
        if self._link.is_wanted and time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            renew = partial(self.renew, Deadline.after(_RENEW_SECONDS))
            start_thread(threading.Thread(target=renew, name="kvtier-filter", daemon=True))
