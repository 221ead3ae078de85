"""One rank's part in the saves and restores that all ranks of an engine make.

The jobs of an engine's step share their calls. protos/kvtier/v1/ranks.proto has the protocol.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kvtier.client.cache import Cache
from kvtier.client.client import Client
from kvtier.client.connection.lease import ClientLease
from kvtier.client.connection.queries import ask
from kvtier.core.errors import Conflict, Error, Overloaded, Unavailable
from kvtier.core.limits import MAX_STEP_JOBS
from kvtier.core.owners import user_metadata
from kvtier.core.prompt import Prompt
from kvtier.core.spec import ModelSpec, is_state
from kvtier.core.stripes import Stripe, stripe_of
from kvtier.memory.pool import runs_within
from kvtier.memory.views.paged import Paged
from kvtier.memory.views.snapshot import Snapshot as Snapshot
from kvtier.memory.views.view import View, view_of
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import decode_slot
from kvtier.wire.status import Stale, from_status, status_of
from kvtier.wire.transports.local import LocalTransport
from kvtier.wire.transports.local_frames import FINISHED
from kvtier.wire.v1 import cache_pb2
from kvtier.wire.v1 import ranks_pb2 as pb

log = logging.getLogger(__name__)

# One each for a history that the daemon has forgotten, an `invalidate`, a prompt that leaves the
# history, and a full history quota.
_MAX_RETRIES = 4
# A call takes no further job once it carries so many, which keeps it within a message's size.
_CALL_TOKENS = 2**20


class Share(NamedTuple):
    """What one rank has of an engine's chunks."""

    spec: ModelSpec
    """That of the whole chunks."""
    shard: ModelSpec
    """That of the rank's tensors."""
    stripe: int
    readers: int
    """How many ranks load these chunks. Replicas read the same stripe."""
    numa_nodes: tuple[int, ...]
    """For each stripe, or empty."""


def _extent(kv: Paged | Snapshot, view: View) -> tuple[int, int]:
    """The first token and the end."""
    if isinstance(kv, Paged):
        return kv._start, view.tokens
    return kv.position - 1 if kv.start is None else kv.start, kv.position


class RankJob(ABC):
    """A job is begun anew only for what the daemon has answered, which all ranks have heard."""

    def __init__(
        self,
        name: str,
        share: Share,
        find_cache: Callable[[], Cache],
        session_id: str | None,
        prompt: Prompt,
        view: View | None,
    ) -> None:
        """`name` is the same on all ranks. `find_cache` is asked again after an `invalidate`."""
        self.session_id = session_id
        self.prompt = prompt
        self.view = view
        self.error: Error | None = None
        """What the daemon has failed it with."""
        self._name = name
        self._share = share
        self._find_cache = find_cache
        self._retries = 0

    @cached_property
    def _stripe(self) -> Stripe:
        return stripe_of(self._share.spec, self._share.stripe)

    def join(self, join: pb.JoinJob, lease: ClientLease, deadline: Deadline) -> None:
        self._binding = binding = self._find_cache()._binding
        join.lease, join.name = lease.number, f"{self._name}/{self._retries}"
        join.stripe, join.readers = self._share.stripe, self._share.readers
        request = self._request(join)
        request.binding.CopyFrom(binding.message(deadline))
        self._known_as = binding.known_as(self.session_id)
        request.prompt.CopyFrom(binding.link.prompts.encode(self._known_as, self.prompt))
        if self.session_id is not None:
            request.session = self.session_id
        if self.view is not None and (gpu := lease.gpu(self.view, deadline)) is not None:
            request.gpu.CopyFrom(gpu)
        if lease.is_local:
            request.numa_nodes.extend(self._share.numa_nodes)

    def must_retry(self, answer: pb.JobAnswer) -> bool:
        """Takes the answer to a join."""
        link, error = self._binding.link, None
        if answer.code:
            error = from_status(status_of(answer.code, answer.error, 0), link.channel.address)
        elif answer.lineage and self._known_as is not None:
            saved = cache_pb2.SaveResponse(lineage=answer.lineage, takes_base_media=True)
            link.prompts.learn(self._known_as, saved, self.prompt)
        self._binding.note(answer.epoch_retired)
        if isinstance(error, Stale):
            link.prompts.forget(self._known_as)
        is_due = answer.epoch_retired or isinstance(error, Stale) or self._adapt_to(error)
        if is_due and self._retries < _MAX_RETRIES:
            self._retries += 1
            return True
        self.error = error
        return False

    def copy(self, lease: ClientLease, window: cache_pb2.Window, deadline: Deadline) -> None:
        if self._share.spec.stripes:
            for slot in window.slots:
                runs = runs_within(decode_slot(slot).runs, *self._stripe.within(slot.tokens))
                slot.runs[:] = [number for run in runs for number in run]
        self._copy(lease, window.slots, deadline)

    def _adapt_to(self, error: Error | None) -> bool:
        """Says whether the job has changed so that it may now succeed."""
        return False

    @abstractmethod
    def _request(self, join: pb.JoinJob) -> cache_pb2.SaveRequest | cache_pb2.RestoreRequest: ...

    @abstractmethod
    def _copy(
        self, lease: ClientLease, slots: Sequence[cache_pb2.Slot], deadline: Deadline
    ) -> None: ...


class RankRestore(RankJob):
    def __init__(
        self,
        name: str,
        share: Share,
        find_cache: Callable[[], Cache],
        session_id: str | None,
        prompt: Prompt,
        into: Paged | Snapshot,
    ) -> None:
        view = view_of(into, share.shard, name="into", writable=True)
        super().__init__(name, share, find_cache, session_id, prompt, view)
        self._start, self.end = _extent(into, view)
        self.ready = self._start
        """How many leading tokens have their KV, or need none."""
        self.tiers: Counter[str] = Counter()

    def _request(self, join: pb.JoinJob) -> cache_pb2.RestoreRequest:
        join.restore.start, join.restore.limit = self._start, self.end
        return join.restore

    def _copy(
        self, lease: ClientLease, slots: Sequence[cache_pb2.Slot], deadline: Deadline
    ) -> None:
        assert self.view is not None
        lease.receive(self.view, slots, deadline)
        for slot in slots:
            self.tiers[slot.tier] += slot.end - slot.first
            if is_state(self._share.spec):
                self.ready = self.end
            elif slot.first == self.ready:
                self.ready = slot.end


class Turn(NamedTuple):
    """What a save says of its request."""

    began_at: float
    """In Unix time. A delete since then outlasts the save."""
    stop: str | None
    """Why it ended. None while it runs, so that its next save is not taken for a return."""
    output_tokens: int
    user: str = ""
    is_handoff: bool = False
    """Another engine adds the reply. If that is stored first, this save must not cut it off."""
    bare_tokens: int = 0
    """How many leading tokens a prefiller has saved without the session."""


class RankSave(RankJob):
    """It replaces the session's history. With no KV, only one rank makes it."""

    def __init__(
        self,
        name: str,
        share: Share,
        find_cache: Callable[[], Cache],
        session_id: str | None,
        prompt: Prompt,
        kv: Paged | Snapshot | None,
        turn: Turn,
    ) -> None:
        view = None if kv is None else view_of(kv, share.shard, name="kv", writable=False)
        super().__init__(name, share, find_cache, session_id, prompt, view)
        self.history_error: Error | None = None
        """Why the KV went to a bare prefix, and not to the session."""
        self._start, self._end = (0, 0) if kv is None or view is None else _extent(kv, view)
        self._turn = turn
        self._replaces = not turn.is_handoff

    def _request(self, join: pb.JoinJob) -> cache_pb2.SaveRequest:
        request, (began_at, stop, output_tokens, user, *_) = join.save, self._turn
        request.kv_start, request.kv_tokens = self._start, self._end
        # The engine's blocks must not wait for S3, and each request brings its history anyway.
        request.needs_s3, request.is_handoff = False, self._turn.is_handoff
        if stop is None:
            request.is_interim = True
        else:
            request.hints.stop, request.hints.output_tokens = stop, output_tokens
        if self.session_id is not None:
            request.replace, request.sent_at = self._replaces, time.time()
            request.bare_tokens = self._turn.bare_tokens
            request.turn_seconds = max(0.0, request.sent_at - began_at)
            if user:
                request.metadata = user_metadata(user)
        return request

    def _adapt_to(self, error: Error | None) -> bool:
        if isinstance(error, Conflict) and not self._replaces:
            self._replaces = True
            return True
        if not isinstance(error, Overloaded) or self.session_id is None or self.view is None:
            return False
        self.session_id, self.history_error = None, error
        return True

    def _copy(
        self, lease: ClientLease, slots: Sequence[cache_pb2.Slot], deadline: Deadline
    ) -> None:
        assert self.view is not None
        lease.send(self.view, slots, deadline)


@dataclass
class _OpenJob:
    job: RankJob
    lease: ClientLease
    window: int = 1
    """The one that it waits for."""


class Step:
    """Runs jobs side by side on the calling thread. All ranks must give it the same jobs."""

    def __init__(
        self, client: Client, engine: int, give_up_at: float, on_end: Callable[[RankJob], None]
    ) -> None:
        """`on_end` is told of a job as soon as nothing touches its tensors any more."""
        self._link = client._link
        self._engine = engine
        self._deadline = Deadline(give_up_at)
        self._on_end = on_end
        self._open: dict[int, _OpenJob] = {}
        self._unjoined: deque[RankJob] = deque()
        self._copied: dict[int, ClientLease] = {}
        """Local leases that have no more to copy, by what their release says."""

    def run(self, jobs: Sequence[RankJob]) -> None:
        """Raises if a call fails as a whole. The jobs that are left have then ended too."""
        self._unjoined += jobs
        try:
            try:
                is_answered = self._call()
            except Stale:
                self._link.reconnect()
                self._unjoined.extendleft(reversed([*map(self._close, list(self._open))]))
                is_answered = self._call()
            while is_answered and self._deadline.left_seconds and (self._open or self._unjoined):
                is_answered = self._call()
        finally:
            for job in [*map(self._close, list(self._open)), *self._unjoined]:
                self._on_end(job)

    def _call(self) -> bool:
        """Says whether the daemon had an answer before the deadline."""
        request = pb.StepRequest(engine=self._engine)
        for number, one in self._open.items():
            request.awaits.add(lease=number, window=one.window)
        tokens = 0
        while self._unjoined and len(self._open) < MAX_STEP_JOBS and tokens < _CALL_TOKENS:
            lease = self._link.lease(self._deadline).open()
            job = self._unjoined.popleft()
            self._open[lease.number] = _OpenJob(job, lease)
            job.join(request.joins.add(), lease, self._deadline)
            tokens += len(job.prompt)
        connections = {one.lease.transport.connection for one in self._open.values()}
        if len(connections) > 1:
            raise Unavailable("the connection to the kvtier daemon was lost during a step")
        request.lease.connection = connections.pop()
        response = self._link.channel.call(request, pb.StepResponse, self._deadline)
        # The shortest copies come first, so that no request waits for a far longer one.
        answers = zip(response.answers, response.leases, strict=True)
        try:
            for data, number in sorted(answers, key=lambda answer: len(answer[0])):
                self._take(number, pb.JobAnswer.FromString(data), number in response.finals)
        finally:
            self._release_copied()
        return bool(response.leases)

    def _take(self, number: int, answer: pb.JobAnswer, is_final: bool) -> None:
        one, window = self._open[number], answer.window
        one.lease.has_ended = bool(answer.code) or (window.last and not window.slots)
        if one.window == 1 and one.job.must_retry(answer):
            self._unjoined.append(self._close(number))
            return
        is_over = window.last or one.job.error is not None
        try:
            if window.slots:
                one.job.copy(one.lease, window, self._deadline)
                if one.lease.is_local and (is_final or window.last):
                    self._copied[number | FINISHED if is_final else number] = one.lease
                    self._on_end(self._open.pop(number).job)
                    return
        except (Unavailable, Overloaded) as error:
            log.info("a job ends short of some KV: %s", error)
            is_over = True
        one.window += 1
        if is_over:
            self._on_end(self._close(number))

    def _release_copied(self) -> None:
        """In one message, so that the daemon wakes once."""
        copied, self._copied = self._copied, {}
        if copied:
            transport = next(iter(copied.values())).transport
            assert isinstance(transport, LocalTransport)
            transport.release(*copied)
        for lease in copied.values():
            lease.has_ended = True
            lease.close()

    def _close(self, number: int) -> RankJob:
        one = self._open.pop(number)
        one.lease.close()
        return one.job


class Hit(NamedTuple):
    stored: int
    prefix: int
    snapshot_at: tuple[int, ...] = ()
    """All as in `RestorePlan`."""


class Awaited(NamedTuple):
    """A save that a lookup waits for."""

    tokens: int
    until: float
    """On the monotonic clock."""


def shortest_hit(
    caches: Sequence[Cache],
    session_id: str | None,
    prompt: Prompt,
    start: int,
    give_up_at: float,
    limit: int | None = None,
    awaited: Awaited | None = None,
) -> Hit:
    """What all of these caches of one client have, in one call.

    If some have recurrent state, the hit ends at a snapshot that is not past `limit`.
    """
    bindings = [cache._binding for cache in caches]
    link, deadline = bindings[0].link, Deadline(give_up_at)
    request = pb.PlanRanksRequest(
        request=cache_pb2.PlanRestoreRequest(session=session_id, start=start, limit=limit),
        bindings=[binding.message(deadline) for binding in bindings],
    )

    def attempt() -> pb.PlanRanksResponse:
        if awaited is not None:
            request.awaited = awaited.tokens
            request.wait_seconds = Deadline(awaited.until).left_seconds
        request.request.prompt.CopyFrom(
            link.prompts.encode(bindings[0].known_as(session_id), prompt)
        )
        return link.channel.call(request, pb.PlanRanksResponse, deadline)

    response = bindings[0].retrying(session_id, attempt)
    bindings[0].note(response.epoch_retired)
    return Hit(response.stored, response.prefix, tuple(response.snapshot_at))


def prefetch(
    cache: Cache, session_id: str | None, prompt: Prompt, numa_nodes: Sequence[int], timeout: float
) -> None:
    """`Cache.prefetch` for ranks in other processes, which are on these nodes."""
    request = cache_pb2.PrefetchRequest(numa_nodes=numa_nodes)
    deadline = Deadline.after(timeout)
    ask(cache._binding, request, cache_pb2.PrefetchResponse, session_id, prompt, deadline)
