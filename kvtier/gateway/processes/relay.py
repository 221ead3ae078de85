"""A front's way to the main process, for requests and for lines of the log."""

import asyncio
import contextlib
import io
import logging
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web
from yarl import URL

log = logging.getLogger(__name__)

_HEADERS = ("Authorization", "X-Api-Key", "X-Session-Id")
_MOST_UNSENT_BYTES = 64 * 2**20


class ForMain(Exception):
    """The request is the main process's to serve, and nothing has been done about it yet."""


class MainProcess:
    def __init__(self, http: aiohttp.ClientSession, lines: asyncio.StreamWriter) -> None:
        self._http = http
        self._lines = lines

    def note(self, line: str) -> None:
        if self._lines.is_closing() or (
            self._lines.transport.get_write_buffer_size() > _MOST_UNSENT_BYTES
        ):
            log.warning("the main process does not take this line of the request log: %s", line)
        else:
            self._lines.write(f"{line}\n".encode())

    async def relay(self, request: web.Request) -> web.StreamResponse:
        """If either side hangs up, so does this on the other."""
        headers = {name: request.headers[name] for name in _HEADERS if name in request.headers}
        url = URL("http://main" + request.rel_url.raw_path_qs, encoded=True)
        stream = web.StreamResponse()
        try:
            data = io.BytesIO(await request.read() if request.method == "POST" else b"")
            async with self._http.request(
                request.method, url, data=data, headers=headers
            ) as answer:
                stream.set_status(answer.status)
                stream.headers.update(answer.headers)
                await stream.prepare(request)
                async for part in answer.content.iter_any():
                    await stream.write(part)
        except (aiohttp.ClientError, web.RequestPayloadError, ConnectionError):
            if request.transport is not None:
                request.transport.abort()
        return stream


@contextlib.asynccontextmanager
async def connect(address: str, lines: asyncio.StreamWriter) -> AsyncIterator[MainProcess]:
    async with aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(address, force_close=True, limit=0),
        timeout=aiohttp.ClientTimeout(),
    ) as http:
        yield MainProcess(http, lines)
    lines.close()
    with contextlib.suppress(ConnectionError):
        await lines.wait_closed()
