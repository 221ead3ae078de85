"""Picks the fastest transport that the address and the worker's role allow."""

import logging
import os
import weakref
from typing import Literal, cast, get_args

from kvtier.core.errors import InvalidArgument
from kvtier.wire.address import UnixAddress
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.transports.base import Transport
from kvtier.wire.transports.local import LocalTransport, NotTrusted
from kvtier.wire.transports.remote import RemoteTransport

log = logging.getLogger(__name__)

Choice = Literal["auto", "sockets", "streams"]


def find_choice(given: Choice | None) -> Choice:
    """The choice given, or else `KVTIER_TRANSPORT`, or else "auto"."""
    found = (os.environ.get("KVTIER_TRANSPORT") or "auto") if given is None else given
    if found not in get_args(Choice):
        raise InvalidArgument(f"transport must be 'auto', 'sockets' or 'streams', not {found!r}")
    return cast(Choice, found)


class Connector:
    def __init__(self, channel: Channel, choice: Choice) -> None:
        self._channel = channel
        self._choice = choice
        self._has_warned = False
        self._remotes: weakref.WeakSet[RemoteTransport] = weakref.WeakSet()

    def open(self, deadline: Deadline) -> Transport:
        channel = self._channel
        if self._choice == "auto" and isinstance(channel.address, UnixAddress):
            try:
                return LocalTransport(channel.address, deadline, channel.credentials.token)
            except NotTrusted:
                log.debug("this worker is not trusted with shared memory, so KV is copied")
        remote = RemoteTransport(
            channel, deadline, None if self._choice == "streams" else self._warn
        )
        self._remotes.add(remote)
        return remote

    def wait_closed(self, deadline: Deadline) -> None:
        for remote in list(self._remotes):
            remote.wait_closed(deadline.left_seconds)

    def cancel(self) -> None:
        """Have the copies that are under way on bulk sockets fail."""
        for remote in list(self._remotes):
            remote.cancel()

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            is_local = isinstance(self._channel.address, UnixAddress)
            log.warning(
                "%s, so KV moves over gRPC streams, which are slower; %s, or choose "
                "transport='streams'",
                reason,
                "upgrade the daemon" if is_local else "open the daemon's bulk_port",
            )
