"""A worker's handle on a daemon."""

import contextlib
from functools import partial
from typing import Self

from kvtier.client.cache import Cache
from kvtier.client.connection.binding import Binding
from kvtier.client.connection.link import DaemonLink
from kvtier.client.location import Location
from kvtier.core.errors import Error, InvalidArgument
from kvtier.core.limits import check_name, check_tenant
from kvtier.core.spec import ModelSpec
from kvtier.threads.primitives import shielded
from kvtier.wire.address import find_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.security.credentials import File, find_credentials
from kvtier.wire.transports.connector import Choice, find_choice
from kvtier.wire.v1.cluster_pb2 import LocateRequest, LocateResponse

DEFAULT_TIMEOUT_SECONDS = 30.0
_FIRST_CONTACT_SECONDS = 1.0


class Client:
    """A worker's connection to a daemon. Use it in a `with`, or close it.

    It connects when first needed, and again after an outage. A call ends at its `timeout` even if
    the daemon is stopped, and its wait for a thread or for other saves counts.

    It is safe across threads. Calls in flight pause for a fork and go on in the parent, and the
    child connects anew. (With `GRPC_ENABLE_FORK_SUPPORT=1`, gRPC makes a fork wait for those calls.
    grpcio 1.76 also waits while the socket to a stopped daemon is full.) When the process exits,
    pending saves finish first.

    After Ctrl-C, or any signal handler that raises, a call first stops its copies and gives back
    its pages, and the client stays usable. A save may or may not have been stored. If the process
    is out of file descriptors, a call that needs a socket raises `Unavailable`, but in the
    process's very first call gRPC aborts it.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        token: str | None = None,
        tls_ca: File | None = None,
        tls_client_cert: File | None = None,
        tls_client_key: File | None = None,
        transport: Choice | None = None,
    ) -> None:
        """`address` is `unix:///path` or `host:port`; else `KVTIER_ADDRESS`; else the default.

        `timeout` is the seconds that a call may take, unless it is given its own. `token` is the
        bearer token. `tls_ca` turns TLS on: it is the PEM file of the authority that signed the
        daemon's certificate. `transport="streams"` keeps all traffic on gRPC, and `"sockets"` maps
        none of the daemon's memory, which suits a process that copies no KV. With `"nixl"`, a
        trusted worker on another host moves KV over RDMA, which TLS does not cover. Each of the
        last five defaults to its variable: `KVTIER_TOKEN`, `KVTIER_TLS_CA` and so on.
        """
        Deadline.after(timeout)
        credentials = find_credentials(token, tls_ca, tls_client_cert, tls_client_key)
        choice = find_choice(transport)
        channel = Channel(find_address(address), credentials, has_call_sockets=choice != "streams")
        self._link = DaemonLink(channel, choice, timeout)

    def cache(self, spec: ModelSpec, *, timeout: float | None = None) -> Cache:
        """The cache of the weights that this worker has now. It works with the daemon down.

        After `kvtier-admin invalidate`, that cache misses and saves only histories, so that a
        worker on the old weights can't refill the store. Call this again once the new weights are
        loaded. A spec whose `revision` changes with the weights needs no `invalidate`.
        """
        cache = self._unbound_cache(spec)
        self._bind_early(cache, timeout)
        return cache

    def locate(
        self, session_id: str, *, tenant: str | None = None, timeout: float | None = None
    ) -> list[Location]:
        """The nodes of the fleet, ranked by how soon each should have the session restored.

        It is never empty, and a session that is new ranks them too. A daemon without a directory
        names itself. A trusted caller may name a `tenant`.
        """
        request = LocateRequest(session=check_name("session id", session_id))
        request.tenant = "" if tenant is None else check_tenant(tenant)
        channel = self._link.channel
        found = channel.call(request, LocateResponse, self._link.deadline(timeout)).locations
        return [
            Location(one.address or str(channel.address), one.seconds, one.tokens) for one in found
        ]

    def close(self, *, timeout: float | None = None) -> None:
        """Finish pending saves, and disconnect.

        Without `timeout`, each save has the time that it was given. Once `timeout` has passed,
        this cancels those that have not begun, disconnects, and raises `Unavailable`. A save that
        has begun may still read its `kv` until its future is done. Calls on other threads get two
        more seconds.
        """
        self._link.close(None if timeout is None else Deadline.after(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unbound_cache(self, spec: ModelSpec) -> Cache:
        if not isinstance(spec, ModelSpec):
            raise InvalidArgument(f"spec must be a kvtier.ModelSpec, not {type(spec).__name__}")
        return Cache(Binding(self._link, spec))

    def _bind_early(self, cache: Cache, timeout: float | None) -> None:
        """Bind the epoch before an `invalidate` can come, and start to map the daemon's memory."""
        deadline = self._link.deadline(timeout)
        if timeout is None:
            deadline = deadline.within(_FIRST_CONTACT_SECONDS)
        with contextlib.suppress(Error):
            cache._binding.message(deadline)
            self._link.connect(deadline)
            if (misses := cache._binding.misses) is not None:
                shielded(partial(misses.renew, deadline), "kvtier-filter")
