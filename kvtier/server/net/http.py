"""The HTTP port: who may read which route. h11 speaks the protocol, for one request a socket."""

import asyncio
import ipaddress
import json
import re
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import NamedTuple

import h11

from kvtier.server.auth.access import Access
from kvtier.server.auth.tokens import Role
from kvtier.server.config.security import resolve
from kvtier.wire.address import TcpAddress
from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.sockets.listen import Acceptor, listen_tcp
from kvtier.wire.status import Unauthenticated

_MAX_SOCKETS = 128
_MAX_HEAD_BYTES = 16 * 2**10
_REQUEST_SECONDS = 10.0
_READ_BYTES = 4096

_HOST = re.compile(r"\[(.*)\](?::\d*)?|([^:]*)(?::\d*)?")
# The status page loads only its own files, and no markup can be assigned in it.
_CONTENT_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": _CONTENT_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Connection": "close",
}
_HEADERS_BY_STATUS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.METHOD_NOT_ALLOWED: {"Allow": "GET, HEAD"},
}


class Reply(NamedTuple):
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK


class Route(NamedTuple):
    answer: Callable[[], Awaitable[Reply]]
    is_public: bool = False
    """Otherwise it is for admins."""
    is_for_monitors: bool = False
    """Whether the monitor role will do too."""


def text_reply(text: str, status: HTTPStatus = HTTPStatus.OK) -> Reply:
    return Reply(f"{text}\n".encode(), status=status)


def json_reply(value: object) -> Reply:
    return Reply(f"{json.dumps(value, indent=2)}\n".encode(), "application/json")


class HttpServer:
    def __init__(self, address: TcpAddress, access: Access, routes: Mapping[str, Route]) -> None:
        self._access = access
        self._routes = routes
        ips = resolve(address, "http")
        self._names = {"localhost", address.host.lower()}
        self._is_private = not (access.tokens.are_required or access.tls) and all(
            ipaddress.ip_address(ip).is_loopback for ip in ips
        )
        """Whether only being on loopback guards this port."""
        listening = listen_tcp(ips, address.port)
        self.port: int = listening[0].getsockname()[1]
        self._acceptor = Acceptor(listening, self._serve, _MAX_SOCKETS)

    async def close(self) -> None:
        self._acceptor.close()
        await self._acceptor.wait_closed()

    async def _serve(self, peer: AsyncSocket) -> None:
        connection = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
        async with asyncio.timeout(_REQUEST_SECONDS):
            if self._access.tls is not None:
                await peer.start_tls(self._access.tls.value.http)
            try:
                while not isinstance(request := connection.next_event(), h11.Request):
                    connection.receive_data(await peer.receive_some(_READ_BYTES))
            except h11.RemoteProtocolError:
                reply = text_reply("the request is malformed or too long", HTTPStatus.BAD_REQUEST)
                await peer.send(_encode(connection, reply, has_body=True))
            else:
                reply = await self._answer(peer, request)
                await peer.send(_encode(connection, reply, has_body=request.method != b"HEAD"))

    async def _answer(self, peer: AsyncSocket, request: h11.Request) -> Reply:
        if (route := self._routes.get(request.target.partition(b"?")[0].decode())) is None:
            return text_reply(f"there is only {', '.join(self._routes)}", HTTPStatus.NOT_FOUND)
        if request.method not in (b"GET", b"HEAD"):
            return text_reply("use GET", HTTPStatus.METHOD_NOT_ALLOWED)
        headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        refusal = None if route.is_public else self._refuse(peer, route, headers)
        return refusal or await route.answer()

    def _refuse(self, peer: AsyncSocket, route: Route, headers: dict[str, str]) -> Reply | None:
        if self._is_private and not self._is_own(headers.get("host", "localhost")):
            advice = "without tokens_file, ask for localhost or an IP address, not another name"
            return text_reply(advice, HTTPStatus.FORBIDDEN)
        names = peer.certificate_names
        if self._access.is_mutual and names is None:
            return text_reply("this needs a client certificate", HTTPStatus.FORBIDDEN)
        roles = (Role.MONITOR, Role.ADMIN) if route.is_for_monitors else (Role.ADMIN,)
        needed = f"with the {' or '.join(role.name.lower() for role in roles)} role"
        if names is not None and (certificates := self._access.certificates) is not None:
            # Until a file names any, every holder is of one tenant, so the figures are its own.
            if route.is_for_monitors and not certificates.are_named:
                return None
            if certificates.find(names).role in roles:
                return None
            advice = f"this needs a certificate that tls_client_roles names {needed}"
            return text_reply(advice, HTTPStatus.FORBIDDEN)
        needed = f"a token {needed}"
        try:
            caller = self._access.tokens.authenticate(headers.get("authorization", ""))
        except Unauthenticated:
            advice = f"this needs the header `Authorization: Bearer TOKEN`, and {needed}"
            return text_reply(advice, HTTPStatus.UNAUTHORIZED)
        if caller.role not in roles:
            return text_reply(f"this needs {needed}", HTTPStatus.FORBIDDEN)
        return None

    def _is_own(self, host: str) -> bool:
        """Any web site can point a name of its own at loopback, and have a browser read from it."""
        match = _HOST.fullmatch(host.strip().lower())
        name = (match[1] or match[2] or "") if match else ""
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._names
        return True


def _encode(connection: h11.Connection, reply: Reply, has_body: bool) -> bytes:
    headers = [
        ("Content-Type", reply.content_type),
        ("Content-Length", str(len(reply.body))),
        *_HEADERS.items(),
        *_HEADERS_BY_STATUS.get(reply.status, {}).items(),
    ]
    head = h11.Response(status_code=reply.status, reason=reply.status.phrase, headers=headers)
    return connection.send(head) + (connection.send(h11.Data(reply.body)) if has_body else b"")
