"""The Cache service: a worker's saves, restores and lookups."""

import time
from collections import deque
from dataclasses import dataclass
from functools import partial

from kvtier.cache import CacheManager
from kvtier.core.errors import InvalidArgument, PermissionDenied
from kvtier.core.limits import (
    MAX_NAME_CHARACTERS,
    MAX_RANKS,
    MAX_TOKENS,
    check_count,
    check_metadata,
    check_name,
    check_number,
)
from kvtier.core.namespace import Namespace
from kvtier.core.snapshots import weights_of
from kvtier.history import HistorySync, Namespaces
from kvtier.history.session import Edit
from kvtier.memory.pages import Nodes
from kvtier.server.auth.tokens import Role
from kvtier.server.monitoring.timings import Timings
from kvtier.server.rpc.guard import Call
from kvtier.server.rpc.messages import (
    ReadRequest,
    decode_began_at,
    decode_hints,
    decode_lease,
    decode_namespace,
    decode_nodes,
    decode_prompt,
    decode_session,
    decode_worker,
    encode_split,
    encode_window,
)
from kvtier.transfer import ChunkLocator, Leases, Restores, Saves, SessionLifecycle, Target
from kvtier.transfer.hybrid import HybridPlanner
from kvtier.transfer.restore import RestoreRange
from kvtier.transfer.save import SaveRange
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import encode_media
from kvtier.wire.v1 import cache_pb2 as pb

_MAX_TIMINGS = 1024


def _limit(request: pb.PrefetchRequest | pb.PlanRestoreRequest) -> int:
    return request.limit if request.HasField("limit") else MAX_TOKENS


@dataclass
class CacheService:
    sync: HistorySync
    namespaces: Namespaces
    cache: CacheManager
    locator: ChunkLocator
    leases: Leases
    saves: Saves
    restores: Restores
    hybrids: HybridPlanner
    lifecycle: SessionLifecycle
    timings: Timings
    fallbacks: deque[str]

    async def bind(self, request: pb.BindRequest, call: Call) -> pb.BindResponse:
        spec = decode_namespace(pb.Binding(spec=request.spec), call).spec
        await self.locator.sync_epochs(call.deadline)
        response = pb.BindResponse(epoch=self.namespaces.epoch(spec.name))
        if call.caller.role >= Role.TRUSTED:
            binding = pb.Binding(spec=request.spec, epoch=response.epoch, tenant=request.tenant)
            namespace = self._bound(binding, call)
            response.namespace_key, response.tenant = namespace.key, namespace.tenant
            response.may_name_tenants = True
        return response

    async def save(self, request: pb.SaveRequest, call: Call) -> pb.SaveResponse:
        if request.needs_s3 and not self.sync.has_bucket:
            raise InvalidArgument("wait_for_s3 is set, but this daemon runs without --s3")
        namespace = self._bound(request.binding, call)
        edit = Edit(
            decode_prompt(request.prompt, call.ids),
            namespace.tokenizer,
            check_metadata(request.metadata) if request.HasField("metadata") else None,
            request.if_version if request.HasField("if_version") else None,
            request.replace,
            decode_hints(request.hints),
            began_at=decode_began_at(request),
            keeps_history=request.keeps_history,
        )
        kv = SaveRange(
            request.kv_start,
            request.kv_tokens,
            request.is_interim,
            request.is_handoff,
            request.bare_tokens,
        )
        state = (
            self._state_of(namespace, request.state, call) if request.HasField("state") else None
        )
        session_id, worker = decode_session(request), decode_worker(request)
        version, lineage, window = await self.saves.save(
            namespace, session_id, edit, kv, worker, call.deadline, state
        )
        response = pb.SaveResponse(
            version=version,
            lineage=lineage,
            epoch_retired=self._is_retired(namespace),
            advises_s3=self.sync.is_fleet,
            takes_base_media=True,
        )
        encode_window(window, response.window)
        return response

    async def await_s3(self, request: pb.AwaitS3Request, call: Call) -> pb.AwaitS3Response:
        session_id = check_name("session id", request.session)
        session = await self.sync.sessions.load(call.tenant_for(request.tenant), session_id)
        await self.sync.wait_for_history(session, request.version, call.deadline)
        return pb.AwaitS3Response()

    async def restore(self, request: pb.RestoreRequest, call: Call) -> pb.RestoreResponse:
        wanted = RestoreRange(request.start, request.limit, request.can_prefill)
        worker = decode_worker(request)
        target = await self._target(request, call, wanted, worker.nodes)
        version = target.session.history.version if target.session else 0
        window, split = await self.restores.restore(target, wanted, worker, call.deadline)
        response = pb.RestoreResponse(
            version=version,
            tokens=len(target.prompt),
            split=encode_split(split) if split else None,
            epoch_retired=self._is_retired(target.namespace),
        )
        encode_window(window, response.window)
        return response

    async def advance(self, request: pb.AdvanceRequest, call: Call) -> pb.Window:
        window = await self.leases.advance(
            decode_lease(request.lease), request.window, call.deadline, request.computed
        )
        encode_window(window, response := pb.Window())
        return response

    async def release(self, request: pb.ReleaseRequest, call: Call) -> pb.ReleaseResponse:
        self.leases.release(*decode_lease(request.lease))
        return pb.ReleaseResponse()

    async def lookup(self, request: pb.LookupRequest, call: Call) -> pb.LookupResponse:
        target = await self._target(request, call)
        return pb.LookupResponse(
            tokens=await self.restores.lookup(target, call.deadline),
            epoch_retired=self._is_retired(target.namespace),
        )

    async def prefetch(self, request: pb.PrefetchRequest, call: Call) -> pb.PrefetchResponse:
        target = await self._target(request, call)
        limit, gpu, nodes = _limit(request), request.gpu.uuid, decode_nodes(request.numa_nodes)
        return pb.PrefetchResponse(
            tokens=await self.restores.prefetch(target, limit, gpu, nodes, call.deadline),
            epoch_retired=self._is_retired(target.namespace),
        )

    async def get_history(self, request: pb.GetHistoryRequest, call: Call) -> pb.GetHistoryResponse:
        session = await self.sync.find(
            call.tenant_for(request.tenant),
            check_name("session id", request.session),
            call.deadline,
        )
        self.sync.sessions.touch(session)
        version, tokenizer, prompt, metadata = session.history
        response = pb.GetHistoryResponse(version=version, tokenizer=tokenizer, metadata=metadata)
        if tokenizer == request.tokenizer:
            response.prompt.ids = prompt.ids
            response.prompt.media.extend(encode_media(prompt.media))
            response.lineage, response.takes_base_media = session.lineage, True
        return response

    async def forget(self, request: pb.ForgetRequest, call: Call) -> pb.ForgetResponse:
        existed = await self.lifecycle.forget(
            call.tenant_for(request.tenant),
            check_name("session id", request.session),
            request.history,
            call.deadline,
            keeps_responses=request.keeps_responses,
        )
        return pb.ForgetResponse(existed=existed)

    async def plan_restore(
        self, request: pb.PlanRestoreRequest, call: Call
    ) -> pb.PlanRestoreResponse:
        target = await self._target(request, call)
        if target.namespace.is_state:
            return await self._plan_hybrid(target, request, call)
        if request.parts or request.HasField("limit"):
            raise InvalidArgument("parts and limit are only for a binding with state")
        plan, stored = await self.restores.plan(target, request.start, call.deadline)
        is_cut = plan.prefix_end < stored and self.cache.costs.declines_hit(target.namespace.key)
        if is_cut:
            self.restores.notes.declined(plan.load_seconds, plan.prefix_seconds)
        return pb.PlanRestoreResponse(
            stored=stored,
            prefix=plan.prefix_end if is_cut else stored,
            prefix_seconds=plan.prefix_seconds if is_cut else plan.load_seconds,
            load_seconds=plan.load_seconds,
            recompute_seconds=plan.recompute_seconds,
            split_seconds=plan.split_seconds,
            epoch_retired=self._is_retired(target.namespace),
        )

    async def await_save(
        self, request: pb.PlanRestoreRequest, end: int, until: Deadline, call: Call
    ) -> None:
        """For `Ranks.PlanRanks`."""
        find_target, tokens = partial(self._target, request, call), range(request.start, end)
        await self.saves.handoffs.wait(self.restores, find_target, tokens, until, call.deadline)

    async def _plan_hybrid(
        self, target: Target, request: pb.PlanRestoreRequest, call: Call
    ) -> pb.PlanRestoreResponse:
        check_count("the number of parts", len(request.parts), 0, MAX_RANKS)
        others = [target._replace(namespace=self._bound(part, call)) for part in request.parts]
        start, has_session = request.start, request.HasField("session")
        plan = await self.hybrids.plan(
            [target, *others], start, _limit(request), has_session, call.deadline
        )
        is_slower = plan.load_seconds > plan.recompute_seconds
        is_declined = is_slower and self.cache.costs.declines_hit(target.namespace.key)
        if is_declined:
            self.restores.notes.declined(plan.load_seconds, plan.recompute_seconds)
        if request.loads_next and not is_declined:
            self.hybrids.read_ahead(plan)
        seconds = plan.recompute_seconds if is_declined else plan.load_seconds
        return pb.PlanRestoreResponse(
            stored=plan.stored,
            prefix=start if is_declined else plan.stored,
            prefix_seconds=seconds,
            load_seconds=plan.load_seconds,
            recompute_seconds=plan.recompute_seconds,
            split_seconds=seconds,
            epoch_retired=any(self._is_retired(part.namespace) for part in (target, *others)),
            snapshot_at=plan.snapshot_at,
            version=target.session.history.version if target.session else 0,
        )

    async def report(self, request: pb.ReportRequest, call: Call) -> pb.ReportResponse:
        check_count("the number of prefills", len(request.prefills), 0, _MAX_TIMINGS)
        for timing in request.prefills:
            check_count("a prefill's end", timing.end, timing.start + 1, MAX_TOKENS)
            check_number("a prefill's seconds", timing.seconds)
        check_number("busy", request.busy, high=1.0)
        if request.fallback:
            reason = check_name("fallback", request.fallback[:MAX_NAME_CHARACTERS])
            if reason not in self.fallbacks:
                self.fallbacks.append(reason)
        if request.prefills or request.HasField("busy"):
            namespace, costs = self._bound(request.binding, call), self.cache.costs
            costs.bind(namespace.key, namespace.spec, timed_by=call.tenant)
            self.cache.bind(namespace)
            for timing in request.prefills:
                costs.observe_prefill(namespace.key, timing.start, timing.end, timing.seconds)
                self.timings.rebuilt(timing.end - timing.start, timing.seconds)
            if request.HasField("busy"):
                costs.observe_load(namespace.key, request.worker, request.busy, time.time())
        return pb.ReportResponse(daemon=self.sync.sessions.run, has_bucket=self.sync.has_bucket)

    async def get_gpu_pools(
        self, request: pb.GetGpuPoolsRequest, call: Call
    ) -> pb.GetGpuPoolsResponse:
        if self.leases.connection_for(decode_lease(request.lease)).is_remote:
            raise PermissionDenied("only a worker that shares the daemon's memory may map its GPUs")
        handles = (gpu.tier.handle for gpu in self.cache.gpus.values())
        return pb.GetGpuPoolsResponse(pools=[pb.GpuPool(**handle._asdict()) for handle in handles])

    async def _target(
        self,
        request: ReadRequest,
        call: Call,
        wanted: RestoreRange | None = None,
        nodes: Nodes = (),
    ) -> Target:
        sent = decode_prompt(request.prompt, call.ids) if request.HasField("prompt") else None
        namespace, session_id = self._bound(request.binding, call), decode_session(request)
        return await self.restores.target(namespace, session_id, sent, call.deadline, wanted, nodes)

    def _bound(self, binding: pb.Binding, call: Call) -> Namespace:
        namespace = self.namespaces.bound(decode_namespace(binding, call))
        if binding.tenant:
            self.cache.costs.bind(namespace.key, namespace.spec, timed_by=call.tenant)
        return namespace

    def _state_of(self, attention: Namespace, binding: pb.Binding, call: Call) -> Namespace:
        state = self._bound(binding, call)
        ours, its = ((one.tenant, one.epoch, weights_of(one.spec)) for one in (attention, state))
        if attention.is_state or not state.is_state or ours != its:
            raise InvalidArgument("state must bind the recurrent state of the same model")
        return state

    def _is_retired(self, namespace: Namespace) -> bool:
        return not self.namespaces.is_live(namespace)
