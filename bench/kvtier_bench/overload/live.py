"""Plays the workload against a daemon. A stand-in holds its ticket for as long as it would work."""

import asyncio
import contextlib
import json
import math
import time
from dataclasses import replace
from pathlib import Path

import kvtier
from kvtier.core.spec import block_bytes
from kvtier.wire.v1 import capacity_pb2 as pb
from kvtier_bench.daemon import Daemon, launch
from kvtier_bench.geometries import LLAMA_8B
from kvtier_bench.overload import workload as w
from kvtier_bench.overload.figures import Reading, Record, Request
from kvtier_bench.overload.oracle import Holding
from kvtier_bench.report import Progress

_SPEC = replace(LLAMA_8B, name=w.MODEL)
_READ_SECONDS = 0.1
# How often a stand-in looks at `should_yield`, in service times.
_LOOK = 0.1


def run(workload: w.Workload, service_seconds: float, folder: Path, progress: Progress) -> Record:
    settings = {
        key: json.dumps(value) if isinstance(value, dict) else value
        for key, value in w.settings(service_seconds).items()
    }
    with contextlib.ExitStack() as cleanup:
        daemon = cleanup.enter_context(launch(folder, host_memory=0, disk_size=0, **settings))

        def report(spec: kvtier.ModelSpec, slots: int) -> None:
            cache = cleanup.enter_context(daemon.client()).cache(spec)
            cache.report(slots=slots, kv_bytes=w.WORKER_TOKENS * block_bytes(spec))

        for _ in range(w.WORKERS):
            report(_SPEC, w.WORKER_SLOTS)
        report(replace(_SPEC, name=w.FALLBACK), w.FALLBACK_SLOTS)
        return asyncio.run(_Run(daemon, service_seconds).play(workload, progress))


class _Run:
    def __init__(self, daemon: Daemon, service_seconds: float) -> None:
        self._daemon = daemon
        self._unit = service_seconds
        self._record = Record()
        self._held_tokens = 0

    def _now(self) -> float:
        return (time.monotonic() - self._began_at) / self._unit

    async def play(self, workload: w.Workload, progress: Progress) -> Record:
        conversations, phase = list(workload.conversations()), -1
        self._end = sum(workload.phases)
        async with kvtier.AsyncClient(self._daemon.address) as client:
            self._cache = client.cache(_SPEC)
            self._began_at = time.monotonic()
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._watch())
                    for conversation in conversations:
                        await asyncio.sleep((conversation.at - self._now()) * self._unit)
                        if phase != (phase := workload.phase_of(conversation.at)):
                            progress(f"load {workload.load if phase == 1 else w.CALM_LOAD}")
                        tasks.create_task(self._talk(conversation))
            except* kvtier.Error as errors:
                raise errors.exceptions[0] from None
        return self._record

    async def _watch(self) -> None:
        record, request = self._record, pb.GetCapacityRequest()
        while not record.readings or self._now() < self._end:
            status = await asyncio.to_thread(self._daemon.call, request, pb.CapacityStatus)
            model = next(model for model in status.models if model.model == w.MODEL)
            share, waiting = model.held_bytes / model.capacity_bytes, sum(model.waiting.values())
            record.readings.append(Reading(self._now(), model.load, model.step, share, waiting))
            record.steps_up, record.steps_down = model.steps_up, model.steps_down
            await asyncio.sleep(_READ_SECONDS)

    async def _talk(self, conversation: w.Conversation) -> None:
        """It ends at its first refusal. An answer that comes too late counts as one."""
        with contextlib.suppress(kvtier.Overloaded, kvtier.Unavailable):
            for number, turn in enumerate(conversation.turns):
                if number and self._now() + turn.thinking >= self._end:
                    return
                await asyncio.sleep(turn.thinking * self._unit)
                await self._ask(conversation, turn, is_returning=number > 0)

    async def _ask(self, conversation: w.Conversation, turn: w.Turn, is_returning: bool) -> None:
        request = Request(self._now(), conversation.is_paid, is_returning)
        self._record.requests.append(request)

        def on_wait(place: int, seconds: float) -> None:
            if request.estimate is None:
                request.estimate = self._now() - request.at + seconds / self._unit

        async with self._cache.admit(
            conversation.id,
            turn.tokens,
            output_tokens=turn.expected_output,
            tenant=w.tenant_of(conversation),
            on_wait=on_wait,
            timeout=w.RETRY_POLICY * self._unit,
        ) as ticket:
            request.wait, request.is_routed = self._now() - request.at, ticket.model != w.MODEL
            prompt = min(turn.tokens, ticket.max_context_tokens or turn.tokens)
            output = min(turn.output, ticket.max_output_tokens or turn.output)
            reserved = min(output, ticket.tokens - prompt)
            await self._work(ticket, w.service_time(prompt, reserved), request)
            began = request.at + request.wait
            known_at = began if request.yields else self._now()
            if output > reserved:
                await ticket.grow(output - reserved, timeout=w.RETRY_POLICY * self._unit)
                await self._work(ticket, w.service_time(0, output - reserved), request)
            if not request.is_routed:
                lengths = turn.expected_output, output, ticket.max_output_tokens or math.inf
                times = (w.service_time(0, length) for length in lengths)
                self._record.holdings.append(Holding(began, known_at, self._now(), *times))

    async def _work(self, ticket: kvtier.AsyncTicket, left: float, request: Request) -> None:
        tokens = 0 if request.is_routed else ticket.tokens
        while True:
            end = self._now() + left
            self._held_tokens += tokens
            share = self._held_tokens / (w.WORKERS * w.WORKER_TOKENS)
            self._record.peak_share = max(self._record.peak_share, share)
            while (left := end - self._now()) > 0 and not ticket.should_yield:
                await asyncio.sleep(min(left, _LOOK) * self._unit)
            self._held_tokens -= tokens
            if left <= 0:
                return
            request.yields += 1
            await ticket.give_way(timeout=w.RETRY_POLICY * self._unit)
