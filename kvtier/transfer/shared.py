"""Saves and restores that the ranks of an engine share, so that the daemon does each only once.

A `SharedJob` holds an ordinary lease, on a connection that stands for the whole engine. Each rank
holds a `RankLease` on its own connection, which ends as any lease does: by a release, with the
connection, or for a remote rank that stalls, by a time-out. The job keeps a window's pages for as
long as any rank may touch them.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

from kvtier.core.chunks import Run
from kvtier.core.errors import InvalidArgument, Overloaded
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import Prompt
from kvtier.core.spec import block_bytes
from kvtier.core.stripes import stripe_count, stripe_of
from kvtier.memory.pages import PageRef
from kvtier.memory.pool import runs_within
from kvtier.transfer.base import Target
from kvtier.transfer.grants import Grant
from kvtier.transfer.leases import Connection, Lease, LeaseId, Leases, Lessee, Window
from kvtier.transfer.restore import RestoreLease
from kvtier.transfer.save import SaveLease
from kvtier.wire.deadline import Deadline

log = logging.getLogger(__name__)

_MAX_JOBS_PER_TENANT = 16384
_QUIET_SECONDS = 60.0
_NO_PROMPT = Prompt(b"", ())


class Answer(NamedTuple):
    """What every rank is told of one window."""

    message: bytes
    ends_lease: bool
    """It has no slots, and no other follows."""


Open = Callable[[LeaseId, bool], Coroutine[Any, Any, Answer]]
"""Opens a job's lease, and is told whether a GPU's pool may serve it. A failure is an answer."""
Advance = Callable[[LeaseId, int, Deadline], Coroutine[Any, Any, Answer]]
"""Is told the number of the window that is done."""


def wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class JobRequest(NamedTuple):
    """What all ranks of a job agree on."""

    caller: str
    """The engine's own tenant, which for a trusted one need not be the namespace's."""
    engine: int
    name: str
    namespace: Namespace
    is_save: bool
    ranks: int


class SharedJob:
    def __init__(
        self,
        request: JobRequest,
        leases: Leases,
        lease_id: LeaseId,
        opening: Coroutine[Any, Any, Answer],
        advance: Advance,
        deadline: Deadline,
        on_end: Callable[[], None],
    ) -> None:
        self.request = request
        self.window_number = 1
        self.answer: Answer | None = None
        """None until that window is ready."""
        self.absent = request.ranks
        """How many ranks are yet to join."""
        self.is_broken = False
        """A save that will store nothing more, since it has lost a rank."""
        self.waiters: set[asyncio.Future[None]] = set()
        """They are done at the next change."""
        self._leases = leases
        self._lease_id = lease_id
        self._advance = advance
        self._deadline = deadline
        self._on_end = on_end
        self._stripes: set[int] = set()
        self._members = 0
        self._holders = 0
        """The members that are not done with the window."""
        self._is_ended = False
        self._task: asyncio.Task[None] | None = None
        self._start(opening)

    @property
    def lease(self) -> Lease | None:
        connection = self._leases.connections.get(self._lease_id.connection)
        return connection.leases.get(self._lease_id.number) if connection else None

    def join(self, stripe: int) -> None:
        if self.request.is_save and stripe in self._stripes:
            raise InvalidArgument(f"two ranks of the save {self.request.name!r} name one stripe")
        if self._holders < self.request.ranks - self.absent:
            self.forget_timing()
        self._stripes.add(stripe)
        self.absent -= 1
        self._members += 1
        self._holders += 1

    @property
    def is_final(self) -> bool:
        """Whether it is a save that needs no pages beyond its window."""
        return isinstance(lease := self.lease, SaveLease) and not lease.has_more

    def finish_window(self, deadline: Deadline | None, *, leaves: bool) -> None:
        """A member is done with the window. It `leaves` if it has no more to copy."""
        self._holders -= 1
        self._members -= leaves
        self._deadline = deadline or self._deadline
        self._settle()

    def leave(self, window_number: int) -> None:
        """A member has stopped copying. It had, or was waiting for, this window."""
        self._members -= 1
        self._holders -= window_number == self.window_number
        if self.answer is None or not self.answer.ends_lease:
            self._lose_rank()
        self._settle()

    def give_up_on_absent(self) -> None:
        self.absent = 0
        self.forget_timing()
        self._lose_rank()
        self._settle()

    def forget_timing(self) -> None:
        """A wait for a late rank, or for other jobs, must not pass for a slow tier."""
        if isinstance(lease := self.lease, RestoreLease):
            lease.forget_timing()

    def _lose_rank(self) -> None:
        if self.request.is_save:
            self.is_broken = True
            self._wake()

    def _settle(self) -> None:
        if self._holders or (self.absent and not self.is_broken):
            return
        if self._members and not self.is_broken:
            self._holders, self.answer = self._members, None
            self.window_number += 1
            done = self.window_number - 1
            self._start(self._advance(self._lease_id, done, self._deadline))
        elif not self._is_ended:
            self._is_ended = True
            if self._task is not None or self.lease is not None:
                self._leases.release(*self._lease_id)
            self._on_end()

    def _start(self, call: Coroutine[Any, Any, Answer]) -> None:
        self._task = asyncio.create_task(self._await_answer(call))

    async def _await_answer(self, call: Coroutine[Any, Any, Answer]) -> None:
        try:
            self.answer = await call
        finally:
            self._task = None
            self._wake()

    def _wake(self) -> None:
        for waiter in self.waiters:
            wake(waiter)


class RankLease(Lease):
    """One rank's part in a job."""

    def __init__(self, connection: Connection, job: SharedJob, stripe: int) -> None:
        super().__init__(connection, Target(job.request.namespace, _NO_PROMPT, None))
        self.job = job
        self.stripe = stripe
        self.is_save = job.request.is_save
        self._wanted = self.window_number = 1
        """Not `window_number` alone, which a stray `Cache.Advance` would count on."""
        self._is_member = True
        self._is_last = not job.absent
        """The last to join a save stays, so that its KV is stored once all ranks have returned."""

    @property
    def may_finish(self) -> bool:
        """Whether it has no more to do or to hear after this window."""
        return self.is_save and not self._is_last and self.job.is_final

    @property
    def is_over(self) -> bool:
        """Whether it will get no more windows."""
        return not self._is_member or self.job.is_broken

    @property
    def answer(self) -> Answer | None:
        """The window that it has asked for, if that is ready."""
        return self.job.answer if self._wanted == self.job.window_number else None

    def ask(self, window_number: int, deadline: Deadline | None) -> None:
        """To ask for the next window is to be done with this one."""
        if window_number == self._wanted or not self._is_member:
            return
        if window_number != self._wanted + 1 or self.answer is None:
            raise InvalidArgument(f"this rank can't be done with window {window_number - 1} yet")
        if self.answer.ends_lease or (self.is_save and not self.is_filled):
            self.close()
        else:
            self._forget_copies()
            self._wanted = self.window_number = window_number
            self._is_member = not self.may_finish
            self.job.finish_window(deadline, leaves=not self._is_member)

    def finish(self) -> None:
        if self.answer is not None and self.may_finish:
            self.ask(self._wanted + 1, None)

    @property
    def granted(self) -> Sequence[Grant]:
        lease = self.job.lease if self._is_member and self.answer else None
        return lease.window if lease else ()

    def hidden_runs(self) -> list[Run]:
        return lease.hidden_runs() if (lease := self.job.lease) else []

    def copied_runs(self, pages: PageRef) -> Iterator[Run]:
        spec = self.job.request.namespace.spec
        stripe, size_bytes = stripe_of(spec, self.stripe), block_bytes(spec)
        for place in range(pages.chunks):
            with pages.select([place]) as chunk:
                runs = list(starmap(Run, chunk.runs))
            blocks = sum(run.size_bytes for run in runs) // size_bytes
            yield from runs_within(runs, *stripe.within(blocks * spec.block_tokens))

    async def advance(self, deadline: Deadline) -> Window:
        raise InvalidArgument("a rank's lease advances through Ranks.Step")

    def void(self) -> None:
        """Whatever voids the leases of a session or a namespace finds the job's own."""

    def close(self) -> None:
        self.is_closed = True
        if self._is_member:
            self._is_member = False
            self.job.leave(self._wanted)


@dataclass
class _Engine:
    connection: int
    """Its jobs' pages count against this one's cap."""
    opened: int = 0
    ended: int = 0


@dataclass
class SharedJobs:
    leases: Leases
    patience_seconds: float
    """The longest that a job keeps pages for a rank that has not joined."""
    _engines: dict[tuple[str, int], _Engine] = field(default_factory=dict)
    _awaited: dict[tuple[str, int, str], tuple[SharedJob, asyncio.TimerHandle]] = field(
        default_factory=dict
    )
    """The jobs that some rank has yet to join."""
    _counts: Counter[str] = field(default_factory=Counter)
    """Of the jobs that have not ended, by tenant."""
    _warned_at: float = -math.inf

    def join(
        self,
        request: JobRequest,
        worker: Lessee,
        stripe: int,
        open_lease: Open,
        advance: Advance,
        deadline: Deadline,
    ) -> RankLease:
        """The two functions are used only if this rank is the first."""
        namespace = request.namespace
        if stripe >= (stripes := stripe_count(namespace.spec)):
            raise InvalidArgument(f"stripe is {stripe}, but the spec has {stripes}")
        connection, _ = self.leases.route(worker)
        key = request.caller, request.engine, request.name
        if key in self._awaited:
            job, timer = self._awaited[key]
            _check_agreement(job.request, request)
            job.join(stripe)
            if not job.absent:
                timer.cancel()
                del self._awaited[key]
        else:
            lease_id = self._next_lease(request.caller, request.engine)
            # A pool is one GPU's, and only a worker on the daemon's machine can map it.
            opening = open_lease(lease_id, request.ranks == 1 and not connection.is_remote)
            on_end = partial(self._end, request.caller, request.engine)
            job = SharedJob(request, self.leases, lease_id, opening, advance, deadline, on_end)
            job.join(stripe)
            if job.absent:
                at = deadline.within(self.patience_seconds).at
                self._awaited[key] = job, asyncio.get_running_loop().call_at(at, self._expire, key)
        lease = connection.leases[worker.lease.number] = RankLease(connection, job, stripe)
        return lease

    def find(self, lease_id: LeaseId) -> RankLease | None:
        connection = self.leases.connections.get(lease_id.connection)
        lease = connection.leases.get(lease_id.number) if connection else None
        return lease if isinstance(lease, RankLease) else None

    def _next_lease(self, tenant: str, engine_number: int) -> LeaseId:
        if self._counts[tenant] >= _MAX_JOBS_PER_TENANT:
            raise Overloaded(f"this tenant has {_MAX_JOBS_PER_TENANT} jobs open", retry_after=0.1)
        self._counts[tenant] += 1
        if (engine := self._engines.get((tenant, engine_number))) is None:
            engine = self._engines[tenant, engine_number] = _Engine(self.leases.connect())
        engine.opened += 1
        return LeaseId(engine.connection, engine.opened)

    def _expire(self, key: tuple[str, int, str]) -> None:
        job, _ = self._awaited.pop(key)
        if (now := time.monotonic()) - self._warned_at >= _QUIET_SECONDS:
            self._warned_at = now
            log.warning(
                "%d of an engine's %d ranks did not come for a job: they are stalled or dead, or "
                "reach another daemon than this one",
                *(job.absent, job.request.ranks),
            )
        job.give_up_on_absent()

    def _end(self, tenant: str, engine_number: int) -> None:
        self._counts[tenant] -= 1
        engine = self._engines[tenant, engine_number]
        engine.ended += 1
        if engine.ended == engine.opened:
            del self._engines[tenant, engine_number]
            self.leases.disconnect(engine.connection)


def _check_agreement(first: JobRequest, other: JobRequest) -> None:
    """The epochs may differ: a rank hears of an `invalidate` only through a job."""
    is_same_spec = (
        first.namespace is other.namespace or first.namespace.spec == other.namespace.spec
    )
    if not is_same_spec or (first.is_save, first.ranks) != (other.is_save, other.ranks):
        raise InvalidArgument(f"the ranks of the job {first.name!r} differ in its spec or its kind")
