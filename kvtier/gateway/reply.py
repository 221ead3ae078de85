"""The answer to one caller. Once a queue notice has gone out, so has the status line."""

import asyncio
import json

from aiohttp import web

from kvtier.gateway.apis.base import encode
from kvtier.gateway.errors import CallerLeft, Refusal
from kvtier.gateway.monitoring import Record

# A caller that reads nothing would keep its slot for ever.
_WRITE_SECONDS = 60.0


class Reply:
    def __init__(self, request: web.Request, record: Record) -> None:
        self._request = request
        self._record = record
        self.stream: web.StreamResponse | None = None

    @property
    def _headers(self) -> dict[str, str]:
        return {"X-Request-Id": self._record.request_id}

    async def notice(self, place: int, seconds: float) -> None:
        """As a comment in the event stream, which clients that do not know of it pass over."""
        notice = json.dumps({"place": place, "wait_seconds": round(seconds, 1)})
        await self.send(f": queue {notice}\n\n".encode())

    async def send(self, events: bytes) -> web.StreamResponse:
        """Raises `CallerLeft`."""
        try:
            async with asyncio.timeout(_WRITE_SECONDS):
                if self.stream is None:
                    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                    self.stream = web.StreamResponse(headers=self._headers | unbuffered)
                    self.stream.content_type = "text/event-stream"
                    await self.stream.prepare(self._request)
                await self.stream.write(events)
        except (ConnectionError, TimeoutError):
            raise CallerLeft from None
        return self.stream

    def whole(
        self, body: bytes, status: int = 200, content_type: str = "application/json"
    ) -> web.Response:
        return web.Response(
            body=body, status=status, content_type=content_type, headers=self._headers
        )

    async def fail(self, refusal: Refusal) -> web.StreamResponse:
        if self.stream is not None:
            return await self.send(b"event: error\ndata: " + encode(refusal.body) + b"\n\n")
        response = self.whole(encode(refusal.body), refusal.status)
        if refusal.retry_after is not None:
            response.headers["Retry-After"] = str(refusal.retry_after)
        return response
