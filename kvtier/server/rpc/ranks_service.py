"""The Ranks service: the jobs of an engine's step, which all of its ranks make."""

import asyncio
from dataclasses import dataclass
from functools import partial

from kvtier.core.errors import Error, InvalidArgument, Unavailable
from kvtier.core.limits import (
    MAX_RANKS,
    MAX_STEP_JOBS,
    MAX_WAIT_SECONDS,
    check_count,
    check_name,
    check_number,
)
from kvtier.core.stripes import stripe_count
from kvtier.server.rpc.cache_service import CacheService
from kvtier.server.rpc.guard import Call
from kvtier.server.rpc.messages import decode_namespace
from kvtier.transfer.leases import LeaseId, Lessee
from kvtier.transfer.shared import Answer, JobRequest, RankLease, SharedJobs, wake
from kvtier.wire.deadline import Deadline
from kvtier.wire.status import to_status
from kvtier.wire.v1 import cache_pb2
from kvtier.wire.v1 import ranks_pb2 as pb

_NO_MORE = Answer(pb.JobAnswer(window=cache_pb2.Window(last=True)).SerializeToString(), True)
# A rank copies one answer's windows in turn. With more than these, most of their time is a wait.
_TIMED_JOBS = 4


@dataclass
class RanksService:
    cache: CacheService
    jobs: SharedJobs

    async def step(self, request: pb.StepRequest, call: Call) -> pb.StepResponse:
        count = len(request.joins) + len(request.awaits)
        check_count("the number of a step's jobs", count, 1, MAX_STEP_JOBS)
        connection = request.lease.connection
        leases: dict[int, RankLease | None] = {}
        for awaited in request.awaits:
            lease = leases[awaited.lease] = self.jobs.find(LeaseId(connection, awaited.lease))
            if lease is not None:
                lease.ask(awaited.window, call.deadline)
        for join in request.joins:
            leases[join.lease] = self._join(request.engine, connection, join, call)
        while not (response := self._take_answers(connection, leases)).leases:
            if not call.deadline.left_seconds:
                break
            await _next_change(leases, call)
        if len(response.leases) > _TIMED_JOBS:
            for lease in filter(None, map(leases.get, response.leases)):
                lease.job.forget_timing()
        return response

    async def plan_ranks(self, request: pb.PlanRanksRequest, call: Call) -> pb.PlanRanksResponse:
        check_count("the number of bindings", len(request.bindings), 1, MAX_RANKS)
        if not request.awaited:
            return await self._plan(request, call)
        seconds = check_number("wait_seconds", request.wait_seconds, high=MAX_WAIT_SECONDS)
        until = call.deadline.within(seconds)
        for binding in request.bindings:
            request.request.binding.CopyFrom(binding)
            await self.cache.await_save(request.request, request.awaited, until, call)
        response = await self._plan(request, call)
        response.prefix = response.stored
        return response

    async def _plan(self, request: pb.PlanRanksRequest, call: Call) -> pb.PlanRanksResponse:
        if any(binding.spec.state for binding in request.bindings):
            return await self._plan_hybrid(request, call)
        request.request.ClearField("limit")
        plans = []
        for binding in request.bindings:
            request.request.binding.CopyFrom(binding)
            plans.append(plan := await self.cache.plan_restore(request.request, call))
            if plan.stored <= request.request.start:
                break
        return pb.PlanRanksResponse(
            stored=min(plan.stored for plan in plans),
            prefix=min(plan.prefix for plan in plans),
            epoch_retired=any(plan.epoch_retired for plan in plans),
        )

    async def _plan_hybrid(self, request: pb.PlanRanksRequest, call: Call) -> pb.PlanRanksResponse:
        state, *others = sorted(request.bindings, key=lambda binding: not binding.spec.state)
        request.request.binding.CopyFrom(state)
        request.request.parts.extend(others)
        plan = await self.cache.plan_restore(request.request, call)
        return pb.PlanRanksResponse(
            stored=plan.stored,
            prefix=plan.prefix,
            epoch_retired=plan.epoch_retired,
            snapshot_at=plan.snapshot_at,
        )

    def _join(self, engine: int, connection: int, join: pb.JoinJob, call: Call) -> RankLease:
        if (kind := join.WhichOneof("request")) is None:
            raise InvalidArgument("a job must be a save or a restore")
        is_save = kind == "save"
        request = join.save if is_save else join.restore
        namespace = decode_namespace(request.binding, call)
        if is_save:
            ranks = stripe_count(namespace.spec) if join.save.kv_tokens else 1
        else:
            ranks = check_count("readers", join.readers, 1, MAX_RANKS)
        name = check_name("a job's name", join.name)
        job = JobRequest(call.tenant, engine, name, namespace, is_save, ranks)
        worker = Lessee(LeaseId(connection, join.lease), request.gpu.uuid)
        return self.jobs.join(
            job,
            worker,
            join.stripe,
            partial(self._open, request, call),
            partial(self._advance, call),
            call.deadline,
        )

    async def _open(
        self,
        request: cache_pb2.SaveRequest | cache_pb2.RestoreRequest,
        call: Call,
        lease: LeaseId,
        may_use_gpu_pool: bool,
    ) -> Answer:
        request.lease.connection, request.lease.number = lease
        request.gpu.has_pool &= may_use_gpu_pool
        try:
            if isinstance(request, cache_pb2.SaveRequest):
                saved = await self.cache.save(request, call)
                return _answer(saved.window, saved.epoch_retired, saved.lineage)
            restored = await self.cache.restore(request, call)
            return _answer(restored.window, restored.epoch_retired)
        except Error as error:
            return _failure(error)

    async def _advance(self, call: Call, lease: LeaseId, done: int, deadline: Deadline) -> Answer:
        request = cache_pb2.AdvanceRequest(window=done)
        request.lease.connection, request.lease.number = lease
        try:
            return _answer(await self.cache.advance(request, Call(call.caller, deadline)))
        except Unavailable:
            return _NO_MORE

    def _take_answers(
        self, connection: int, leases: dict[int, RankLease | None]
    ) -> pb.StepResponse:
        response = pb.StepResponse()
        for number, lease in leases.items():
            answer = lease.answer if lease and not lease.is_closed else None
            if (lease is None or lease.is_over) and not (answer and answer.ends_lease):
                answer = _NO_MORE
            if answer is not None:
                response.leases.append(number)
                response.answers.append(answer.message)
                if lease is not None and answer.ends_lease:
                    self.jobs.leases.release(connection, number)
                elif lease is not None and lease.may_finish:
                    response.finals.append(number)
        return response


async def _next_change(leases: dict[int, RankLease | None], call: Call) -> None:
    """Returns when one of the jobs has changed, or at the deadline."""
    loop = asyncio.get_running_loop()
    changed: asyncio.Future[None] = loop.create_future()
    jobs = [lease.job for lease in leases.values() if lease]
    for job in jobs:
        job.waiters.add(changed)
    timer = loop.call_at(call.deadline.at, wake, changed)
    try:
        await changed
    finally:
        timer.cancel()
        for job in jobs:
            job.waiters.discard(changed)


def _answer(window: cache_pb2.Window, epoch_retired: bool = False, lineage: int = 0) -> Answer:
    message = pb.JobAnswer(window=window, lineage=lineage, epoch_retired=epoch_retired)
    return Answer(message.SerializeToString(), window.last and not window.slots)


def _failure(error: Error) -> Answer:
    code, details, _ = to_status(error)
    message = pb.JobAnswer(code=code.value[0], error=details.encode(errors="replace").decode())
    return Answer(message.SerializeToString(), ends_lease=True)
