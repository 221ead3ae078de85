"""The Admin service."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from kvtier.cache import CacheManager
from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import check_name, check_tenant
from kvtier.core.stripes import stripe_count
from kvtier.eventloop.slices import in_slices
from kvtier.history import HistorySync, Namespaces, records
from kvtier.history.backup import exports, imports
from kvtier.history.replaced import ReplacedVersion
from kvtier.history.session import Edit, SentPrompt, Session
from kvtier.server.maintenance import catalog, deleting
from kvtier.server.maintenance.accounts import Findings
from kvtier.server.maintenance.catalog import Catalog, Placement
from kvtier.server.maintenance.deleting import BulkDeleter
from kvtier.server.maintenance.upkeep import Upkeep
from kvtier.server.monitoring.status import StatusReporter
from kvtier.server.rpc.guard import Call
from kvtier.transfer import SessionLifecycle
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier.wire.v1.records_pb2 import SessionRecord

_PAGE_SIZE = 100
_MAX_PAGE_SIZE = 10_000
_MAX_PROBLEMS = 100
_PROGRESS_SECONDS = 0.2


class _Named(Protocol):
    tenant: str
    session: str


@dataclasses.dataclass
class AdminService:
    sync: HistorySync
    namespaces: Namespaces
    cache: CacheManager
    lifecycle: SessionLifecycle
    catalog: Catalog
    deleter: BulkDeleter
    reporter: StatusReporter
    upkeep: Upkeep
    check: Callable[[Findings], Awaitable[None]]

    async def get_status(self, request: pb.GetStatusRequest, call: Call) -> pb.Status:
        return self.reporter.status()

    async def list_sessions(
        self, request: pb.ListSessionsRequest, call: Call
    ) -> pb.ListSessionsResponse:
        try:
            first = bytes.fromhex(request.page_token)[:511]
        except ValueError:
            raise InvalidArgument("the page token is not one that a listing gave") from None
        wanted = catalog.Filter(
            request.tenant or call.tenant,
            request.prefix,
            request.model,
            request.idle_seconds,
            request.user,
        )
        count = min(request.page_size or _PAGE_SIZE, _MAX_PAGE_SIZE)
        page, following = await self.catalog.list_sessions(wanted, first, count)
        response = pb.ListSessionsResponse(next_page_token=following.hex())
        async for record in in_slices(page):
            response.sessions.append(self._summary(record))
        return response

    async def show_session(self, request: pb.ShowSessionRequest, call: Call) -> pb.SessionDetail:
        session = await self._find(request, call)
        await self.lifecycle.survey(session, call.deadline)
        detail = self._detail(session)
        detail.replaced = len(await self._replaced(session))
        detail.branches = await self.sync.inventory.count_branches(session, call.deadline)
        return detail

    async def explain_session(
        self, request: pb.ExplainSessionRequest, call: Call
    ) -> pb.ExplainSessionResponse:
        session = await self._find(request, call)
        await self.lifecycle.survey(session, call.deadline)
        return pb.ExplainSessionResponse(
            session=self._describe(session),
            policy=self.reporter.policy,
            kv=[
                pb.Explanation(
                    model=part.target.namespace.spec.name,
                    rank=part.target.namespace.spec.rank,
                    tokens=part.reach.tokens,
                    snapshots=_snapshots(part),
                    tiers=found.tokens_by_tier,
                    returns=[
                        pb.ReturnChance(within_seconds=seconds, chance=chance)
                        for seconds, chance in found.return_chance.items()
                    ],
                    restore_seconds=found.restore_seconds,
                    prefill_source=found.prefill_source,
                    measured_prefill_seconds=found.measured_prefill_seconds,
                    steps=[pb.Step(**dataclasses.asdict(step)) for step in found.steps],
                )
                for part, found in self.catalog.explanations(session)
            ],
        )

    async def move_session(self, request: pb.MoveSessionRequest, call: Call) -> pb.SessionDetail:
        session = await self._find(request, call)
        await self.catalog.move(session, request.tier, call.deadline)
        return self._detail(session)

    async def forget_session(
        self, request: pb.ForgetSessionRequest, call: Call
    ) -> pb.ForgetSessionResponse:
        name = request.tenant or call.tenant, check_name("session id", request.session)
        return pb.ForgetSessionResponse(
            existed=await self.lifecycle.forget(*name, request.history, call.deadline)
        )

    async def list_replaced(
        self, request: pb.ListReplacedRequest, call: Call
    ) -> pb.ListReplacedResponse:
        session = await self._find(request, call)
        response = pb.ListReplacedResponse(session=self._describe(session))
        async for one in in_slices(await self._replaced(session)):
            response.histories.add(
                version=one.version,
                tokenizer=one.tokenizer,
                tokens=one.tokens,
                lost_tokens=one.tokens - one.kept_tokens,
                replaced_at=one.replaced_at,
                expires_at=one.expires_at,
            )
        return response

    async def read_replaced(
        self, request: pb.ReadReplacedRequest, call: Call
    ) -> pb.ReadReplacedResponse:
        session = await self._find(request, call)
        old = await self.sync.sessions.replaced.read(session.tenant, session.id, request.version)
        copy = Session(session.tenant, session.id, old)
        return pb.ReadReplacedResponse(history=records.to_backup(copy))

    async def recover_replaced(
        self, request: pb.RecoverReplacedRequest, call: Call
    ) -> pb.RecoverReplacedResponse:
        sessions, began_at = self.sync.sessions, time.time()
        session = await self._find(request, call)
        old = await sessions.replaced.read(session.tenant, session.id, request.version)
        before, prompt = (
            session.history.version,
            SentPrompt(old.prompt.ids, tuple(old.prompt.media)),
        )
        edit = Edit(prompt, old.tokenizer, old.metadata, if_version=before, began_at=began_at)
        with sessions.replaced.always_keeping(session):
            await sessions.save(session.tenant, session.id, edit, ())
        return pb.RecoverReplacedResponse(
            session=self._describe(session),
            previous_version=before,
            is_previous_kept=any(one.version == before for one in await self._replaced(session)),
        )

    async def delete_sessions(
        self, request: pb.DeleteSessionsRequest, call: Call
    ) -> pb.DeleteSessionsResponse:
        tenant = check_tenant(request.tenant if request.all else request.tenant or call.tenant)
        if not request.all:
            check_name(request.WhichOneof("which") or "prefix", request.user or request.prefix)
        wanted = deleting.Selection(tenant, request.prefix, request.dry_run, request.user)
        page = await self.deleter.delete_page(wanted, request.page_token, call.deadline)
        return pb.DeleteSessionsResponse(
            ids=page.ids,
            next_page_token=page.next_token,
            searched=page.searched,
            tenant=tenant,
            problems=page.problems,
        )

    async def drop_tenant(self, request: pb.DropTenantRequest, call: Call) -> pb.DropTenantResponse:
        tenant = check_tenant(request.tenant)
        if request.dry_run:
            return pb.DropTenantResponse(chunks=await self.deleter.count_chunks(tenant))
        return pb.DropTenantResponse(chunks=await self.lifecycle.drop_tenant(tenant, call.deadline))

    async def invalidate(self, request: pb.InvalidateRequest, call: Call) -> pb.InvalidateResponse:
        model = check_name("model", request.model)
        known = bool(self.namespaces.of_model(model))
        chunks, is_shared = await self.lifecycle.invalidate(model, call.deadline)
        return pb.InvalidateResponse(chunks=chunks, known=known, s3_pending=not is_shared)

    async def flush(self, request: pb.FlushRequest, call: Call) -> pb.FlushResponse:
        await self.upkeep.flush()
        await self.cache.finish_deferred_deletes()
        return pb.FlushResponse()

    async def verify(self, request: pb.VerifyRequest, call: Call) -> pb.VerifyResponse:
        await self.check(findings := Findings())
        return _verify_response(findings)

    async def verify_with_progress(
        self,
        request: pb.VerifyWithProgressRequest,
        call: Call,
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        checking = asyncio.ensure_future(self.check(findings := Findings()))
        try:
            while not (await asyncio.wait([checking], timeout=_PROGRESS_SECONDS))[0]:
                await send(_progress(findings).SerializeToString())
        finally:
            checking.cancel()
        checking.result()
        await send(_progress(findings, _verify_response(findings)).SerializeToString())

    async def export_histories(
        self, request: pb.ExportHistoriesRequest, call: Call
    ) -> pb.ExportHistoriesResponse:
        page = await exports.export_page(self.sync, request.page_token, request.local_only)
        return pb.ExportHistoriesResponse(
            histories=page.histories, problems=page.problems, next_page_token=page.next_token
        )

    async def import_histories(
        self, request: pb.ImportHistoriesRequest, call: Call
    ) -> pb.ImportHistoriesResponse:
        done = await imports.import_histories(
            self.sync, request.histories, request.replace, call.deadline
        )
        response = pb.ImportHistoriesResponse()
        for stored, outcome in done:
            if outcome is imports.Outcome.IMPORTED:
                response.imported += 1
            elif outcome is imports.Outcome.UNCHANGED:
                response.unchanged += 1
            else:
                response.left.add(tenant=stored.tenant, id=stored.id, reason=outcome)
                response.conflicts.extend([stored.id] * (outcome in imports.CONFLICTS))
        return response

    async def _find(self, request: _Named, call: Call) -> Session:
        session_id = check_name("session id", request.session)
        return await self.sync.find(request.tenant or call.tenant, session_id, call.deadline)

    async def _replaced(self, session: Session) -> list[ReplacedVersion]:
        return await self.sync.sessions.replaced.versions(session.tenant, session.id)

    def _describe(self, session: Session) -> pb.SessionSummary:
        return self._summary(records.to_record(session, session.history, session.replica))

    def _summary(self, record: SessionRecord) -> pb.SessionSummary:
        specs = (self.namespaces.spec(chain.namespace) for chain in record.chains)
        keys = (one.key for chain in record.chains for one in chain.snapshots)
        return pb.SessionSummary(
            id=record.id,
            tenant=record.tenant,
            version=record.version,
            tokens=record.tokens,
            tokenizer=record.tokenizer,
            models=sorted({spec.name for spec in specs if spec}),
            created_at=record.created_at,
            used_at=record.used_at,
            snapshots=sum(self.cache.local(key) is not None for key in keys),
        )

    def _detail(self, session: Session) -> pb.SessionDetail:
        return pb.SessionDetail(
            session=self._describe(session),
            kv=map(_session_kv, self.catalog.placements(session)),
            media=len(session.history.prompt.media),
            metadata_bytes=len(session.history.metadata),
        )


def _snapshots(found: Placement) -> list[pb.Snapshot]:
    return [pb.Snapshot(**one._asdict()) for one in found.snapshots]


def _session_kv(found: Placement) -> pb.SessionKv:
    namespace = found.target.namespace
    return pb.SessionKv(
        model=namespace.spec.name,
        rank=namespace.spec.rank,
        stripes=stripe_count(namespace.spec),
        namespace=namespace.key.hex(),
        tokens=found.reach.tokens,
        size_bytes=sum(chunk.info.size_bytes for chunk in found.chunks),
        tiers=found.tokens_by_tier,
        snapshots=_snapshots(found),
    )


def _verify_response(findings: Findings) -> pb.VerifyResponse:
    return pb.VerifyResponse(
        sessions=findings.sessions,
        chunks=findings.chunks,
        problem_count=len(findings.problems),
        problems=findings.problems[:_MAX_PROBLEMS],
        skipped=findings.skipped,
    )


def _progress(
    findings: Findings, result: pb.VerifyResponse | None = None
) -> pb.VerifyWithProgressResponse:
    return pb.VerifyWithProgressResponse(
        sessions=findings.sessions,
        chunks=findings.chunks,
        read_bytes=findings.read_bytes,
        total_sessions=findings.total_sessions,
        total_chunks=findings.total_chunks,
        result=result,
    )
