"""The Cache service: checks what a worker sent, and hands it to the store."""

import time
from functools import lru_cache

from kvtier.core.errors import InvalidArgument, PermissionDenied
from kvtier.core.limits import (
    MAX_NAME_CHARACTERS,
    MAX_TOKENS,
    check_count,
    check_metadata,
    check_name,
    check_number,
)
from kvtier.core.namespace import Namespace
from kvtier.history.session import Edit, Hints, SentPrompt
from kvtier.server.rpc.guard import Call
from kvtier.transfer.forecast import Split
from kvtier.transfer.leases import LeaseId, Window
from kvtier.transfer.lifecycle import Store
from kvtier.transfer.matching import Target
from kvtier.transfer.transfers import Offer, Transfers, Wish, Worker
from kvtier.wire.messages import decode_media, decode_spec, encode_media, encode_slot
from kvtier.wire.v1 import cache_pb2 as pb

_Read = pb.RestoreRequest | pb.LookupRequest | pb.PrefetchRequest | pb.PlanRestoreRequest
_MAX_BINDING_BYTES = 64 * 1024
_MAX_TIMINGS = 1024
# Any more is taken for a difference of the clocks.
_MAX_WAY_SECONDS = 2.0


@lru_cache(maxsize=256)
def _decode_binding(tenant: str, data: bytes) -> Namespace:
    if len(data) > _MAX_BINDING_BYTES:
        raise InvalidArgument(f"the spec has {len(data)} bytes; the limit is {_MAX_BINDING_BYTES}")
    binding = pb.Binding.FromString(data)
    return Namespace(tenant, decode_spec(binding.spec), binding.epoch)


def _namespace(binding: pb.Binding, call: Call) -> Namespace:
    return _decode_binding(call.tenant, binding.SerializeToString())


def _session(request: _Read | pb.SaveRequest) -> str | None:
    return check_name("session id", request.session) if request.HasField("session") else None


def _prompt(message: pb.Prompt) -> SentPrompt:
    media = decode_media(message.media)
    return SentPrompt(message.ids, media, message.base_lineage, message.base_tokens)


def _lease(message: pb.LeaseId) -> LeaseId:
    return LeaseId(message.connection, message.number)


def _worker(request: pb.SaveRequest | pb.RestoreRequest) -> Worker:
    return Worker(
        _lease(request.lease), request.gpu.uuid, request.gpu.has_pool, request.is_layerwise
    )


def _hints(message: pb.Hints) -> Hints:
    hints = Hints(**{field.name: value for field, value in message.ListFields()})
    check_name("stop", hints.stop or "", may_be_empty=True)
    if hints.expected_return_seconds is not None:
        check_number("expected_return", hints.expected_return_seconds)
    for what, value in (("priority", hints.priority), ("kv_ttl", hints.kv_ttl_seconds)):
        if value is not None:
            check_number(what, value, may_be_zero=False)
    return hints


def _began_at(request: pb.SaveRequest) -> float | None:
    if not request.HasField("turn_seconds"):
        return None
    now = time.time()
    sent_at = check_number("sent_at", request.sent_at, high=1e12) or now
    way_seconds = min(max(0.0, now - sent_at), _MAX_WAY_SECONDS)
    return now - way_seconds - check_number("turn_seconds", request.turn_seconds)


def _window(window: Window) -> pb.Window:
    return pb.Window(
        slots=[encode_slot(grant.slot, grant.tier, grant.on_gpu) for grant in window.grants],
        last=window.last,
        stored_tokens=window.stored_tokens,
        number=window.number,
    )


def _split(split: Split) -> pb.Split:
    spans = [pb.Span(**span._asdict()) for span in split.spans]
    return pb.Split(spans=spans, patience_seconds=split.patience_seconds, a=split.a, b=split.b)


class CacheService:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._transfers = Transfers(store)

    async def bind(self, request: pb.BindRequest, call: Call) -> pb.BindResponse:
        model = _namespace(pb.Binding(spec=request.spec), call).spec.name
        await self._store.elsewhere.sync_epochs(call.deadline)
        return pb.BindResponse(epoch=self._store.namespaces.epoch(model))

    async def save(self, request: pb.SaveRequest, call: Call) -> pb.SaveResponse:
        if request.needs_s3 and not self._store.elsewhere.is_on:
            raise InvalidArgument("wait_for_s3 is set, but this daemon runs without --s3")
        namespace = self._bound(request.binding, call)
        edit = Edit(
            _prompt(request.prompt),
            namespace.tokenizer,
            check_metadata(request.metadata) if request.HasField("metadata") else None,
            request.if_version if request.HasField("if_version") else None,
            request.replace,
            _hints(request.hints),
            began_at=_began_at(request),
        )
        offer = Offer(request.kv_start, request.kv_tokens, request.is_interim)
        version, lineage, window = await self._transfers.save(
            namespace, _session(request), edit, offer, _worker(request), call.deadline
        )
        return pb.SaveResponse(
            version=version,
            lineage=lineage,
            window=_window(window),
            epoch_retired=self._is_retired(namespace),
            advises_s3=self._store.elsewhere.is_fleet,
        )

    async def await_s3(self, request: pb.AwaitS3Request, call: Call) -> pb.AwaitS3Response:
        session_id = check_name("session id", request.session)
        session = await self._store.sessions.load(call.tenant, session_id)
        await self._store.elsewhere.wait_for_history(session, request.version, call.deadline)
        return pb.AwaitS3Response()

    async def restore(self, request: pb.RestoreRequest, call: Call) -> pb.RestoreResponse:
        target = await self._target(request, call)
        version = target.session.history.version if target.session else 0
        wish = Wish(request.start, request.limit, request.can_prefill)
        window, split = await self._transfers.restore(target, wish, _worker(request), call.deadline)
        return pb.RestoreResponse(
            version=version,
            tokens=len(target.prompt),
            split=_split(split) if split else None,
            window=_window(window),
            epoch_retired=self._is_retired(target.namespace),
        )

    async def advance(self, request: pb.AdvanceRequest, call: Call) -> pb.Window:
        leases = self._store.leases
        return _window(
            await leases.advance(
                _lease(request.lease), request.window, call.deadline, request.computed
            )
        )

    async def release(self, request: pb.ReleaseRequest, call: Call) -> pb.ReleaseResponse:
        self._store.leases.release(*_lease(request.lease))
        return pb.ReleaseResponse()

    async def lookup(self, request: pb.LookupRequest, call: Call) -> pb.LookupResponse:
        target = await self._target(request, call)
        return pb.LookupResponse(
            tokens=await self._transfers.lookup(target, call.deadline),
            epoch_retired=self._is_retired(target.namespace),
        )

    async def prefetch(self, request: pb.PrefetchRequest, call: Call) -> pb.PrefetchResponse:
        target = await self._target(request, call)
        return pb.PrefetchResponse(
            tokens=await self._transfers.prefetch(target, request.gpu.uuid, call.deadline),
            epoch_retired=self._is_retired(target.namespace),
        )

    async def get_history(self, request: pb.GetHistoryRequest, call: Call) -> pb.GetHistoryResponse:
        session = await self._store.find(
            call.tenant, check_name("session id", request.session), call.deadline
        )
        self._store.sessions.touch(session)
        version, tokenizer, prompt, metadata = session.history
        response = pb.GetHistoryResponse(version=version, tokenizer=tokenizer, metadata=metadata)
        if tokenizer == request.tokenizer:
            response.prompt.ids = prompt.ids
            response.prompt.media.extend(encode_media(prompt.media))
            response.lineage = session.lineage
        return response

    async def forget(self, request: pb.ForgetRequest, call: Call) -> pb.ForgetResponse:
        forget = self._store.delete if request.history else self._store.drop
        existed = await forget(
            call.tenant, check_name("session id", request.session), call.deadline
        )
        return pb.ForgetResponse(existed=existed)

    async def plan_restore(
        self, request: pb.PlanRestoreRequest, call: Call
    ) -> pb.PlanRestoreResponse:
        target = await self._target(request, call)
        plan, stored = await self._transfers.plan(target, request.start, call.deadline)
        # A prior is no reason to turn a hit down.
        is_measured = self._store.mover.costs.is_measured(target.namespace.key)
        return pb.PlanRestoreResponse(
            stored=stored,
            prefix=plan.prefix_end if is_measured else stored,
            prefix_seconds=plan.prefix_seconds if is_measured else plan.load_seconds,
            load_seconds=plan.load_seconds,
            recompute_seconds=plan.recompute_seconds,
            split_seconds=plan.split_seconds,
            epoch_retired=self._is_retired(target.namespace),
        )

    async def report(self, request: pb.ReportRequest, call: Call) -> pb.ReportResponse:
        check_count("the number of prefills", len(request.prefills), 0, _MAX_TIMINGS)
        for timing in request.prefills:
            check_count("a prefill's end", timing.end, timing.start + 1, MAX_TOKENS)
            check_number("a prefill's seconds", timing.seconds)
        check_number("busy", request.busy, high=1.0)
        if request.fallback:
            self._store.note_fallback(
                check_name("fallback", request.fallback[:MAX_NAME_CHARACTERS])
            )
        if request.prefills or request.HasField("busy"):
            namespace, costs = self._bound(request.binding, call), self._store.mover.costs
            self._store.mover.bind(namespace)
            for timing in request.prefills:
                costs.observe_prefill(namespace.key, timing.start, timing.end, timing.seconds)
                self._store.observer.rebuilt(timing.end - timing.start, timing.seconds)
            if request.HasField("busy"):
                costs.observe_load(namespace.key, request.worker, request.busy, time.time())
        return pb.ReportResponse()

    async def get_gpu_pools(
        self, request: pb.GetGpuPoolsRequest, call: Call
    ) -> pb.GetGpuPoolsResponse:
        if self._store.leases.connection_for(_lease(request.lease)).is_remote:
            raise PermissionDenied("only a worker that shares the daemon's memory may map its GPUs")
        handles = (gpu.handle for gpu in self._store.mover.gpus.values())
        return pb.GetGpuPoolsResponse(pools=[pb.GpuPool(**handle._asdict()) for handle in handles])

    async def _target(self, request: _Read, call: Call) -> Target:
        sent = _prompt(request.prompt) if request.HasField("prompt") else None
        return await self._transfers.target(
            self._bound(request.binding, call), _session(request), sent, call.deadline
        )

    def _bound(self, binding: pb.Binding, call: Call) -> Namespace:
        return self._store.namespaces.bound(_namespace(binding, call))

    def _is_retired(self, namespace: Namespace) -> bool:
        return not self._store.namespaces.is_live(namespace)
