"""Valkey or Redis: who is in the fleet, and hints on who holds what. All of it expires.

docs/internals/formats.md lists the keys. Nothing here is believed until a node has confirmed it.
"""

import asyncio
import contextlib
import logging
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import valkey.asyncio as valkey
from valkey import exceptions

from kvtier.core.errors import InvalidArgument, StartupError, Unavailable
from kvtier.remote.fleet.secret import Secret
from kvtier.remote.fleet.url import DirectoryUrl
from kvtier.threads.breaker import Breaker
from kvtier.threads.outage import Outage
from kvtier.wire.deadline import Deadline
from kvtier.wire.security import tls

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SESSION_SECONDS = 86400
PREFIX_SECONDS = 3600
_HOLDERS = 4
_CALL_SECONDS = 1.0
_CONNECTIONS = 8
_NODE_ID = re.compile(rb"[0-9a-f]{16}")
_BUSY = ("BUSY", "MASTERDOWN", "TRYAGAIN")
"""Refusals that end by themselves."""

_Command = tuple[str | bytes | float, ...]


class Beat(NamedTuple):
    was_known: bool
    """If not, the directory may have lost this node's hints too."""
    nodes: int
    replaced: bytes | None
    """The record that the directory had under this node's id."""


def _node_ids(values: Iterable[object]) -> list[str]:
    return [one.decode() for one in values if isinstance(one, bytes) and _NODE_ID.fullmatch(one)]


def _tls_options(url: DirectoryUrl) -> dict[str, Any]:
    """The files are checked here, since the client would read them only as it connects."""
    try:
        files = {name: tls.read_pem(name, path) for name, path in url.files.items()}
        if "ssl_ca_certs" in files:
            tls.check_authorities(files["ssl_ca_certs"])
        if "ssl_certfile" in files:
            tls.check_identity(files["ssl_certfile"], files["ssl_keyfile"])
    except InvalidArgument as error:
        raise StartupError(f"directory: {error}") from None
    paths = {name: str(file.path) for name, file in files.items()}
    return {"connection_class": valkey.SSLConnection, "ssl_check_hostname": True, **paths}


class Directory:
    """Every call raises `Unavailable` if it fails. After that only `beat` tries, until it works."""

    def __init__(self, url: DirectoryUrl) -> None:
        self.url = url
        self.secret: Secret | None = None
        self.node = ""
        """The id of the last heartbeat. No other call works before the first."""
        self.why_unused = "the fleet's secret has yet to be read from S3"
        """Empty from the first heartbeat until it is closed."""
        pool = valkey.ConnectionPool(
            host=url.address.host,
            port=url.address.port,
            db=url.database,
            username=url.user or None,
            password=url.password or None,
            socket_timeout=None,
            **(_tls_options(url) if url.is_tls else {}),
        )
        self._pool = pool
        self._client = valkey.Valkey.from_pool(pool)
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        self._breaker = Breaker(1, math.inf)
        self._outage = Outage(
            log, f"the directory at {url}", "going on without other nodes' KV until it answers"
        )
        self._clock_ahead_seconds = 0.0

    @property
    def note(self) -> str:
        """Why it is taken to be down."""
        return self._breaker.last_failure or self.why_unused

    async def check(self, deadline: Deadline) -> float | None:
        """Its time, or None if it is down. Raises `StartupError` for what waiting won't mend."""
        try:
            async with asyncio.timeout_at(deadline.at):
                seconds, _ = await self._client.time()
            return float(seconds)
        except Exception as error:  # noqa: BLE001
            is_refusal = isinstance(
                error, exceptions.AuthenticationError | exceptions.ResponseError
            )
            if is_refusal and not str(error).startswith(_BUSY):
                advice = "check its user, password and database"
            elif "CERTIFICATE" in str(error).upper():
                advice = "check ssl_ca_certs, ssl_certfile, and that its certificate names its host"
            else:
                return None
            raise StartupError(f"{self._describe(error)}; {advice}") from None

    async def beat(self, node: str, record: bytes, lifetime_seconds: float) -> Beat:
        """Lifetimes run on the directory's clock, so nodes need not agree on the time."""
        signed, members = self._secret.sign(record), self._key("nodes")
        with self._guard():
            if self.note:
                # After a failover the old server still answers, and the name leads to the new one.
                async with asyncio.timeout(_CALL_SECONDS):
                    await self._pool.disconnect()
            (seconds, microseconds), (before,), _ = await self._send(
                ("TIME",),
                ("MGET", self._key("node", node)),
                ("SET", self._key("node", node), signed, "PX", int(1000 * lifetime_seconds)),
            )
            now = float(seconds + microseconds / 1e6)
            added, *_, count = await self._send(
                ("ZADD", members, now + lifetime_seconds, node),
                ("ZREMRANGEBYSCORE", members, "-inf", now),
                ("EXPIRE", members, SESSION_SECONDS),
                ("ZCARD", members),
            )
            beat = Beat(not added, int(count), self._secret.verify(before or b""))
        self.node, self._clock_ahead_seconds = node, now - time.time()
        self._breaker.succeeded()
        self._outage.succeeded()
        self.why_unused = ""
        return beat

    async def leave(self, node: str) -> None:
        await self._call(("DEL", self._key("node", node)), ("ZREM", self._key("nodes"), node))

    async def nodes(self) -> list[str]:
        (found,) = await self._call(("ZRANGE", self._key("nodes"), 0, -1))
        with self._guard():
            return _node_ids(found)

    async def records(self, nodes: Sequence[str]) -> list[bytes | None]:
        """None for a node that has expired, or whose record no node has signed."""
        if not nodes:
            return []
        (found,) = await self._call(("MGET", *(self._key("node", node) for node in nodes)))
        with self._guard():
            pairs = zip(nodes, found, strict=True)
            return [self._secret.verify(signed) if signed else None for _, signed in pairs]

    async def announce(
        self, node: str, sessions: Mapping[bytes, float], chunks: Iterable[bytes]
    ) -> None:
        """`sessions` gives the Unix time at which the node last used each."""
        commands: list[_Command] = [
            ("SET", self._hint("p", key), node, "EX", PREFIX_SECONDS) for key in chunks
        ]
        for key, used_at in sessions.items():
            hint = self._hint("s", key)
            commands += [
                ("ZADD", hint, "GT", int(1000 * (used_at + self._clock_ahead_seconds)), node),
                ("ZREMRANGEBYRANK", hint, 0, -_HOLDERS - 1),
                ("EXPIRE", hint, SESSION_SECONDS),
            ]
        await self._call(*commands)

    async def holders(
        self, session: bytes | None, chunks: Sequence[bytes] = ()
    ) -> tuple[list[str], list[str]]:
        """Nodes that had the session, the latest first; and those that had one of the chunks."""
        commands: list[_Command] = []
        if session is not None:
            commands.append(("ZRANGE", self._hint("s", session), 0, _HOLDERS - 1, "REV"))
        if chunks:
            commands.append(("MGET", *(self._hint("p", key) for key in chunks)))
        found = await self._call(*commands)
        with self._guard():
            return _node_ids(found[0] if session else ()), _node_ids(found[-1] if chunks else ())

    async def forget(self, session: bytes) -> None:
        await self._call(("DEL", self._hint("s", session)))

    async def close(self) -> None:
        self.why_unused = "this node has left the fleet"
        with contextlib.suppress(Exception):
            async with asyncio.timeout(_CALL_SECONDS):
                await self._client.aclose()

    @property
    def _secret(self) -> Secret:
        if self.secret is None:
            raise Unavailable(self.note)
        return self.secret

    def _key(self, *parts: str) -> str:
        return ":".join((f"kvtier{FORMAT_VERSION}", self._secret.fleet, *parts))

    def _hint(self, kind: str, key: bytes) -> str:
        return self._key(kind, self._secret.name(key))

    async def _call(self, *commands: _Command) -> list[Any]:
        if self.note:
            raise Unavailable(self.note)
        with self._guard():
            return await self._send(*commands)

    async def _send(self, *commands: _Command) -> list[Any]:
        async with asyncio.timeout(_CALL_SECONDS), self._turns:
            pipeline = self._client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            answers: list[Any] = await pipeline.execute(raise_on_error=False)
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """Around a call and the reading of its answer, which may have any shape."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self._breaker.failed(self._describe(error))
            self._outage.failed(self._reason(error))
            raise Unavailable(self.note) from None

    def _describe(self, error: BaseException) -> str:
        return f"the directory at {self.url} fails: {self._reason(error)}"

    def _reason(self, error: BaseException) -> str:
        """A server that does not know a command repeats its arguments."""
        reason = str(error).partition("with args")[0].strip(" .,") or "no answer in time"
        if self.url.password:
            reason = reason.replace(self.url.password, "***")
        return reason[:200]
