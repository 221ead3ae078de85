"""Before a node goes: its histories to S3, and its sessions' KV to the nodes that take over."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator

from kvtier.core.errors import Error, Unavailable
from kvtier.history import HistorySync, records
from kvtier.history.database import Database
from kvtier.remote.fleet.estimates import Estimator
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.cluster_pb2 import DrainResponse
from kvtier.wire.v1.nodes_pb2 import Answer, TakeQuestion

_AT_ONCE = 4
# The rest of the time is for what must reach S3.
_HANDING_SHARE = 0.7

HandOn = Callable[[TakeQuestion, int, Deadline], Awaitable[Answer]]
"""Has another node take a session, of which this one holds so many tokens."""


async def drain(
    sync: HistorySync,
    estimator: Estimator,
    flush: Callable[[], Awaitable[None]],
    hand_on: HandOn,
    deadline: Deadline,
) -> DrainResponse:
    """Raises `Unavailable` unless every history is in S3."""
    handing = deadline.within(_HANDING_SHARE * deadline.left_seconds)
    response, left = DrainResponse(), Counter[str]()

    async def work(sessions: Iterator[TakeQuestion]) -> None:
        for one in sessions:
            if not handing.left_seconds:
                response.note = "time ran out before all sessions were looked at; raise --timeout"
                return
            here = await estimator.here(one.session.tenant, one.session.id)
            if here is not None and here.held_tokens:
                response.sessions += 1
                answer = await hand_on(one, here.held_tokens, handing)
                left.update([answer.refusal] if answer.refusal else [])
                response.handed_on += not answer.refusal
                response.handed_bytes += 0 if answer.refusal else answer.size_bytes

    # Those who take a session read its history from the bucket.
    await _send_histories(sync, deadline)
    await sync.sessions.write_hints()
    sessions = iter(
        await asyncio.to_thread(_latest_first, sync.sessions.database, sync.sessions.now())
    )
    await asyncio.gather(*(work(sessions) for _ in range(_AT_ONCE)))
    response.left.update(left)
    try:
        async with asyncio.timeout(_HANDING_SHARE * deadline.left_seconds):
            await flush()
    except (TimeoutError, Error) as error:
        reason = str(error) or "time ran out; raise --timeout"
        response.note = response.note or f"not all KV has been written: {reason}"
    await _send_histories(sync, deadline)
    return response


async def _send_histories(sync: HistorySync, deadline: Deadline) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout_at(deadline.at):
            return await sync.flush()
    raise Unavailable(f"{sync.backlog().histories} histories have not reached S3 in time")


def _latest_first(database: Database, now: float) -> list[TakeQuestion]:
    found = []
    for _, record in records.scan_records(database):
        if record.chains:
            found.append(question := TakeQuestion(idle_seconds=now - record.used_at))
            question.session.tenant, question.session.id = record.tenant, record.id
    return sorted(found, key=lambda one: one.idle_seconds)
