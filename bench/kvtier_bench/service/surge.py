"""More newcomers than one node can serve, and then few again."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import openai

from kvtier.wire.v1 import capacity_pb2 as pb
from kvtier_bench.daemon import Daemon
from kvtier_bench.service.chats import Chat

REPLY_TOKENS, CAPPED_TOKENS, TURNS = 12, 8, 3
WINDOW_SECONDS = 8
# All steps but the fallback, which needs an engine of a second model.
LADDER = {
    "cut_free": True,
    "shorten_retention": {"idle": "20s"},
    "preempt_sooner": True,
    "cap_output": {"tokens": CAPPED_TOKENS},
    "cap_context": {"tokens": 256},
    "features_off": {"features": ["logprobs"]},
    "close_gate": True,
}
_THINK_SECONDS = 1.0
_SAMPLE_SECONDS = 0.2
_CALM, _PEAK = 0.3, 3.0
_CALM_SECONDS, _RISE_SECONDS, _PEAK_SECONDS = 10, 30, 10
_CLOSED_SECONDS = 3
_LONGEST_SURGE_SECONDS = _LONGEST_RECOVERY_SECONDS = 120
_LAST_NEWCOMERS = 3


@dataclass
class Visit:
    at_seconds: float
    output_tokens: list[int] = field(default_factory=list)
    """Of each turn that was served."""
    refusal: str = ""


@dataclass
class Sample:
    at_seconds: float
    offered: float
    """Newcomers, over what the node can serve."""
    load: float
    steps: list[str]


@dataclass
class Surge:
    conversations_per_second: float
    visits: list[Visit] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)

    def spans(self) -> dict[str, tuple[float, float]]:
        """When each step that came on did so, and when it was last on."""
        times = {
            step: [it.at_seconds for it in self.samples if step in it.steps] for step in LADDER
        }
        return {step: (found[0], found[-1]) for step, found in times.items() if found}


async def _converse(chat: Chat, visit: Visit, think_seconds: float) -> None:
    try:
        for turn in range(TURNS):
            await asyncio.sleep(think_seconds if turn else 0)
            answer = await chat.add(f"I am {chat.name}. Name a city.").reply(REPLY_TOKENS)
            visit.output_tokens.append(answer.output_tokens)
    except openai.APIError as error:
        visit.refusal = error.message


async def _capacity(new_chat: Callable[[], Chat], slots: int) -> float:
    """Conversations a second, with every slot taken."""
    began_at = time.monotonic()
    await asyncio.gather(*(_converse(new_chat(), Visit(0), 0) for _ in range(slots)))
    return slots / (time.monotonic() - began_at)


async def run(client: openai.AsyncOpenAI, model: str, daemon: Daemon, slots: int) -> Surge:
    numbers = itertools.count()

    def new_chat() -> Chat:
        return Chat(client, model, f"visitor{next(numbers)}-1", has_tools=False)

    async def state() -> pb.ModelCapacity:
        status = await asyncio.to_thread(daemon.call, pb.GetCapacityRequest(), pb.CapacityStatus)
        return next(one for one in status.models if one.model == model)

    surge = Surge(await _capacity(new_chat, slots))
    await asyncio.sleep(WINDOW_SECONDS)
    began_at, due, now, degraded_at = time.monotonic(), 1.0, 0.0, 0.0
    fall_at: float = _CALM_SECONDS + _RISE_SECONDS + _PEAK_SECONDS

    def is_over() -> bool:
        calm_at = max(degraded_at, fall_at)
        later = sum(visit.at_seconds > calm_at for visit in surge.visits)
        return now > calm_at + _CALM_SECONDS and later >= _LAST_NEWCOMERS

    async with asyncio.TaskGroup() as conversations:
        while now < fall_at + _LONGEST_RECOVERY_SECONDS and not is_over():
            found = await state()
            before, now = now, time.monotonic() - began_at
            # The capacity is only an estimate, so the peak lasts until the gate has closed.
            if now < min(fall_at, _LONGEST_SURGE_SECONDS) and "close_gate" not in found.steps_on:
                fall_at = max(fall_at, now + _CLOSED_SECONDS)
            risen = min(max(now - _CALM_SECONDS, 0) / _RISE_SECONDS, 1) if now < fall_at else 0
            offered = _CALM + (_PEAK - _CALM) * risen
            surge.samples.append(Sample(now, offered, found.load, list(found.steps_on)))
            degraded_at = now if found.steps_on else degraded_at
            due += (now - before) * offered * surge.conversations_per_second
            while due >= 1:
                due -= 1
                surge.visits.append(Visit(now))
                conversations.create_task(_converse(new_chat(), surge.visits[-1], _THINK_SECONDS))
            await asyncio.sleep(_SAMPLE_SECONDS)
    return surge
