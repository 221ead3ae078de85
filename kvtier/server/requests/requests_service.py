"""The Requests service: what an admin asks about one tenant's requests and conversations."""

import asyncio
import heapq
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from kvtier.cache.losses import Losses
from kvtier.core.errors import SessionNotFound
from kvtier.core.limits import check_count, check_name
from kvtier.core.units import format_size
from kvtier.eventloop.slices import in_batches
from kvtier.history import HistorySync, Namespaces
from kvtier.history.session import session_digest
from kvtier.server.requests.diagnosis import Diagnosis, summary
from kvtier.server.requests.entries import Request
from kvtier.server.requests.recent import RecentLog
from kvtier.server.rpc.guard import Call
from kvtier.wire.messages import encode_media
from kvtier.wire.v1 import requests_pb2 as pb

_LISTED = 20
_MAX_LISTED = 1000


def _parts(request_id: str) -> str:
    return f"-{request_id}-".replace("_", "-")


@dataclass
class RequestsService:
    log: RecentLog
    sync: HistorySync
    namespaces: Namespaces
    losses: Losses

    async def list_requests(
        self, request: pb.ListRequestsRequest, call: Call
    ) -> pb.ListRequestsResponse:
        def fits(one: Request) -> bool:
            return not request.only_misses or 2 * one.sources.get("computed", 0) > one.tokens

        limit = check_count("limit", request.limit or _LISTED, 1, _MAX_LISTED)
        found = await self._latest(request, call, fits, limit)
        return pb.ListRequestsResponse(requests=map(summary, found))

    async def explain_request(
        self, request: pb.ExplainRequestRequest, call: Call
    ) -> pb.ExplainRequestResponse:
        wanted = check_name("request id", request.id, may_be_empty=True)
        found = await self._latest(request, call, lambda one: one.id == wanted, 1)
        # vLLM puts a sample's number and its route's mark before an X-Request-Id, and more after.
        found = found or await self._latest(
            request, call, lambda one: not wanted or _parts(wanted) in _parts(one.id), 1
        )
        if not found:
            raise SessionNotFound(self._why_unknown(request.tenant or call.tenant))
        one, deleted_at = found[0], 0.0
        if one.session is not None:
            digest = session_digest(one.namespace.tenant, one.session)
            deleted_at = await asyncio.to_thread(self.sync.sessions.tombstones.read, digest)
        diagnosis = Diagnosis(one, self.log, self.namespaces, self.losses, deleted_at)
        return pb.ExplainRequestResponse(
            request=summary(one), causes=await diagnosis.causes(), tokenizer=one.namespace.tokenizer
        )

    async def read_transcript(self, request: pb.ReadTranscriptRequest, call: Call) -> pb.Transcript:
        session_id = check_name("session id", request.session)
        session = await self.sync.find(request.tenant or call.tenant, session_id, call.deadline)
        version, tokenizer, prompt, _ = session.history
        media = encode_media(prompt.media)
        return pb.Transcript(version=version, tokenizer=tokenizer, ids=prompt.ids, media=media)

    async def _latest(
        self,
        request: pb.ListRequestsRequest | pb.ExplainRequestRequest,
        call: Call,
        fits: Callable[[Request], bool],
        limit: int,
    ) -> list[Request]:
        session = check_name("session id", request.session) if request.HasField("session") else None
        found: list[Request] = []
        async for batch in in_batches(self.log.entries(request.tenant or call.tenant)[::-1]):
            requests = (one for one in batch if isinstance(one, Request))
            found += (one for one in requests if session in (None, one.session) and fits(one))
            found = heapq.nlargest(limit, found, attrgetter("at"))
        return found

    def _why_unknown(self, tenant: str) -> str:
        if not self.log.capacity_bytes:
            return "this daemon remembers no requests, since its recent_memory is 0"
        return (
            f"no such request of tenant {tenant!r} is remembered; this daemon keeps those of the "
            f"last hour that fit its recent_memory of {format_size(self.log.capacity_bytes)}"
        )
