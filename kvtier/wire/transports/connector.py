"""Picks the fastest transport that the address and the worker's role allow."""

import logging
import os
import weakref
from typing import Literal, cast, get_args

from kvtier.core.errors import InvalidArgument
from kvtier.wire.address import UnixAddress
from kvtier.wire.deadline import Deadline
from kvtier.wire.nixl.agent import INSTALL, find_build
from kvtier.wire.nixl.staging import Staging
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.transports.base import Transport
from kvtier.wire.transports.local import LocalTransport, NotTrusted
from kvtier.wire.transports.remote import RemoteTransport

log = logging.getLogger(__name__)

Choice = Literal["auto", "nixl", "sockets", "streams"]


def find_choice(given: Choice | None) -> Choice:
    """The choice given, or else `KVTIER_TRANSPORT`, or else "auto"."""
    found = (os.environ.get("KVTIER_TRANSPORT") or "auto") if given is None else given
    if found not in get_args(Choice):
        raise InvalidArgument(
            f"transport must be 'auto', 'nixl', 'sockets' or 'streams', not {found!r}"
        )
    if found == "nixl" and find_build() is None:
        raise InvalidArgument(f"transport is 'nixl', but {INSTALL}")
    return cast(Choice, found)


class Connector:
    def __init__(self, channel: Channel, choice: Choice) -> None:
        self._channel = channel
        self._choice = choice
        self._has_warned = self._lacks_nixl = False
        self._nixl: Staging | None = None
        self._remotes: weakref.WeakSet[RemoteTransport] = weakref.WeakSet()

    def open(self, deadline: Deadline) -> Transport:
        channel = self._channel
        if self._choice in ("auto", "nixl") and isinstance(channel.address, UnixAddress):
            try:
                return LocalTransport(channel.address, deadline, channel.credentials.token)
            except NotTrusted:
                log.debug("this worker is not trusted with shared memory, so KV is copied")
        remote = RemoteTransport(
            channel, deadline, None if self._choice == "streams" else self._warn, self._open_nixl
        )
        self._remotes.add(remote)
        return remote

    def _open_nixl(self, is_offered: bool, deadline: Deadline) -> Staging | None:
        if self._choice != "nixl":
            return None
        if not is_offered:
            if not self._lacks_nixl:
                self._lacks_nixl = True
                log.warning(
                    "KV moves over sockets, and not with NIXL: that takes a daemon with `nixl` "
                    "set, and a worker with the trusted role"
                )
            return None
        if self._nixl is None or self._nixl.is_inherited:
            self._nixl = Staging()
        self._nixl.wait(deadline.left_seconds / 4)
        return self._nixl

    def wait_closed(self, deadline: Deadline) -> None:
        if self._nixl is not None:
            self._nixl.close()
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
