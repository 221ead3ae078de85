"""The certificates, tokens and roles in force, which follow their files.

The files are looked at once a second, and a change is taken once it has stood for a quarter of a
second. A file that is wrong leaves the last good ones in force. When an authority leaves, every TCP
connection is closed, and clients that are still accepted connect again.

A revoked token or name loses its connections, leases, streams, sockets, tickets and reported
capacity at once. A call that is being answered may still commit its history, but gets no pages. The
pages that a revoked local worker is copying are set aside until it releases them or exits, so a
late write damages nothing. Its mapping of the arena can't be taken away.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

from kvtier.core.errors import Unavailable
from kvtier.eventloop.periodic import Job, every
from kvtier.server.auth.certificates import Certificates, parse_certificates
from kvtier.server.auth.tls import ServerTls
from kvtier.server.auth.tokens import CallersFile, Tokens, parse_tokens, read_callers_file
from kvtier.wire.security.watched import POLL_SECONDS, Watched

log = logging.getLogger(__name__)

# A file that is being written can be valid on the way, as after each whole line.
_SETTLE_SECONDS = 0.25


class _Callers(NamedTuple):
    file: CallersFile
    parsed: Tokens | Certificates


class Access:
    def __init__(
        self, tls: Watched[ServerTls] | None, tokens_file: str | None, roles_file: str | None
    ) -> None:
        """At most one of the two files is given. Raises `StartupError`."""
        self.tls = tls
        self._authorities = tls.value.client_authorities if tls else frozenset()
        """All that may have signed the certificate of an open connection."""
        self.is_mutual = bool(self._authorities)
        self.on_revoked: list[Callable[[], None]] = []
        """Each ends what callers hold whose `is_revoked` has been set."""
        self.on_distrust: list[Callable[[], None]] = []
        """Called when an authority has left `tls_client_ca`."""
        self._tokens_file, self._roles_file = tokens_file, roles_file
        self._reading = asyncio.Lock()
        self._callers: Watched[_Callers] | None = None
        if (path := roles_file if tokens_file is None else tokens_file) is not None:
            self._callers = Watched([path], self._read_callers)
        parsed = self._callers.value.parsed if self._callers else None
        self.tokens = parsed if isinstance(parsed, Tokens) else Tokens(None)
        self.certificates: Certificates | None = None
        """None unless certificates say who the callers on TCP are."""
        if self.is_mutual and tokens_file is None:
            self.certificates = parsed if isinstance(parsed, Certificates) else Certificates(None)

    @property
    def tenants(self) -> frozenset[str]:
        """Those that the files give a worker."""
        return (self.certificates or self.tokens).tenants

    def jobs(self) -> list[Job]:
        return [every(POLL_SECONDS, self._poll)] if self.tls or self._callers else []

    async def reload(self) -> None:
        """Read the tokens or roles at once. Raises `StartupError`, and then nothing has changed."""
        if self._callers is not None:
            async with self._reading:
                self._callers.value = await asyncio.to_thread(self._read_callers)
                self._apply(self._callers.value.parsed)

    async def _poll(self) -> None:
        if self._callers is not None:
            async with self._reading:
                if await asyncio.to_thread(self._callers.poll, _SETTLE_SECONDS):
                    self._apply(self._callers.value.parsed)
                    log.info("%r has changed, and is in force", self._callers.value.file)
        if self.tls is not None:
            has_changed = await asyncio.to_thread(self.tls.poll, _SETTLE_SECONDS)
            self._keep_only(self.tls.value.client_authorities)
            if has_changed:
                log.info("the TLS files have changed, and are in force")

    def _keep_only(self, authorities: frozenset[bytes]) -> None:
        self._authorities |= authorities
        if self._authorities != authorities:
            try:
                for listener in self.on_distrust:
                    listener()
            except OSError as error:
                # Out of file descriptors, most likely. The next poll tries again.
                raise Unavailable(
                    f"can't close a former authority's connections: {error}"
                ) from None
            self._authorities = authorities
            log.info("an authority has left tls_client_ca, so all clients must connect again")

    def _read_callers(self) -> _Callers:
        if self._tokens_file is not None:
            file = read_callers_file("tokens_file", self._tokens_file)
        else:
            file = read_callers_file("tls_client_roles", str(self._roles_file))
        if self._callers is not None:
            file.check_whole(self._callers.value.file)
        parse = parse_certificates if self._tokens_file is None else parse_tokens
        return _Callers(file, parse(file))

    def _apply(self, parsed: Tokens | Certificates) -> None:
        if isinstance(parsed, Tokens):
            self.tokens.replace_with(parsed)
        elif self.certificates is not None:
            self.certificates.replace_with(parsed)
        for listener in self.on_revoked:
            listener()
