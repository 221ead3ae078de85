"""The HTTP port: one small request a socket, answered on the daemon's loop."""

import asyncio
import http.client
import io
import ipaddress
import json
import re
import ssl
from collections.abc import Awaitable, Callable, Mapping
from email.message import Message
from http import HTTPStatus
from typing import NamedTuple

from kvtier.server.auth.access import Access
from kvtier.server.auth.certificates import names_in_ssl
from kvtier.server.auth.tokens import Role
from kvtier.server.config.security import resolve
from kvtier.wire.address import TcpAddress
from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.sockets.listen import Acceptor, listen_tcp
from kvtier.wire.status import Unauthenticated

_MAX_SOCKETS = 128
_MAX_HEAD_BYTES = 16 * 2**10
_REQUEST_SECONDS = 10.0
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_REQUEST_LINE = re.compile(rb"([A-Z]+) (/[^\s?]*)\S* HTTP/1\.[01]\r?\n")

_HOST = re.compile(r"\[(.*)\](?::\d*)?|([^:]*)(?::\d*)?")
# The status page loads only its own files, and no markup can be assigned in it.
_CONTENT_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)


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
        async with asyncio.timeout(_REQUEST_SECONDS):
            if self._access.tls is not None:
                await peer.start_tls(self._access.tls.value.http)
            head = b""
            while not _END_OF_HEAD.search(head) and len(head) < _MAX_HEAD_BYTES:
                head += await peer.receive_some(_MAX_HEAD_BYTES - len(head))
            reply = await self._answer(peer, head)
            await peer.send(_head_of(reply) + (b"" if head.startswith(b"HEAD ") else reply.body))

    async def _answer(self, peer: AsyncSocket, head: bytes) -> Reply:
        try:
            if not (line := _REQUEST_LINE.match(head)) or not _END_OF_HEAD.search(head):
                raise http.client.HTTPException
            headers = http.client.parse_headers(io.BytesIO(head[line.end() :]))
        except http.client.HTTPException:
            return text_reply("the request is malformed or too long", HTTPStatus.BAD_REQUEST)
        if (route := self._routes.get(line[2].decode("latin-1"))) is None:
            return text_reply(f"there is only {', '.join(self._routes)}", HTTPStatus.NOT_FOUND)
        if line[1] not in (b"GET", b"HEAD"):
            return text_reply("use GET", HTTPStatus.METHOD_NOT_ALLOWED)
        refusal = None if route.is_public else self._refuse(peer, route, headers)
        return refusal or await route.answer()

    def _refuse(self, peer: AsyncSocket, route: Route, headers: Message) -> Reply | None:
        if self._is_private and not self._is_own(str(headers.get("Host", "localhost"))):
            advice = "without tokens_file, ask for localhost or an IP address, not another name"
            return text_reply(advice, HTTPStatus.FORBIDDEN)
        certificate = peer.raw.getpeercert() if isinstance(peer.raw, ssl.SSLSocket) else None
        if self._access.is_mutual and not certificate:
            return text_reply("this needs a client certificate", HTTPStatus.FORBIDDEN)
        roles = (Role.MONITOR, Role.ADMIN) if route.is_for_monitors else (Role.ADMIN,)
        needed = f"with the {' or '.join(role.name.lower() for role in roles)} role"
        if certificate and (certificates := self._access.certificates) is not None:
            # Until a file names any, every holder is of one tenant, so the figures are its own.
            if route.is_for_monitors and not certificates.are_named:
                return None
            if certificates.find(names_in_ssl(certificate)).role in roles:
                return None
            advice = f"this needs a certificate that tls_client_roles names {needed}"
            return text_reply(advice, HTTPStatus.FORBIDDEN)
        needed = f"a token {needed}"
        try:
            caller = self._access.tokens.authenticate(str(headers.get("Authorization", "")))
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


def _head_of(reply: Reply) -> bytes:
    lines = [
        f"HTTP/1.1 {reply.status.value} {reply.status.phrase}",
        f"Content-Type: {reply.content_type}",
        f"Content-Length: {len(reply.body)}",
        "Cache-Control: no-store",
        f"Content-Security-Policy: {_CONTENT_POLICY}",
        "X-Content-Type-Options: nosniff",
        "Connection: close",
    ]
    if reply.status is HTTPStatus.UNAUTHORIZED:
        lines.append("WWW-Authenticate: Bearer")
    if reply.status is HTTPStatus.METHOD_NOT_ALLOWED:
        lines.append("Allow: GET, HEAD")
    return "\r\n".join([*lines, "", ""]).encode()
