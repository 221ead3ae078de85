"""One model's sessions and KV."""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar, Unpack

from kvtier.client.admission.arguments import check_admit, check_offer
from kvtier.client.admission.tickets import OnWait, Ticket
from kvtier.client.arguments import (
    Kv,
    MediaList,
    Prefills,
    SaveOptions,
    State,
    Tokens,
    check_optional_prompt,
    check_prefills,
    check_prompt,
    check_restore,
    check_save,
    check_session,
)
from kvtier.client.connection.binding import Binding
from kvtier.client.connection.history import read_history, read_prompt
from kvtier.client.connection.misses import Spared
from kvtier.client.connection.queries import ask, ask_plan
from kvtier.client.outcomes.outcome import Contact
from kvtier.client.outcomes.restores import Question
from kvtier.client.results import Restored, RestorePlan, Saved, SessionInfo
from kvtier.client.transfer.layers import LayerRestore, LayerSave
from kvtier.client.transfer.restore import Prefill, RestoreCall
from kvtier.client.transfer.save import SaveCall
from kvtier.core.errors import Overloaded, Unavailable
from kvtier.core.limits import MAX_TOKENS, check_count, check_name, check_number
from kvtier.core.prompt import Prompt
from kvtier.core.spec import ModelSpec
from kvtier.memory.numa.locality import worker_nodes
from kvtier.memory.tokens import unpack_tokens
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import cache_pb2 as pb

_TIMED_CALLS = 5

_Answer = TypeVar("_Answer")


class Cache:
    """One model's sessions and KV. Made by `Client.cache`, and safe across threads and fork.

    A session id of `None` means a bare prefix, which has no history. A later prompt that extends it
    hits all of it, from 16 tokens on. One that parts from it within its last, partial chunk matches
    to 16 tokens or a block. So does one that parts within the four chunks before, but only on the
    daemon that saved them, until it restarts. Otherwise, and for another session's KV, a match is
    in whole chunks. One that is saved with `stop` is a turn, and goes with a deleted session whose
    history starts with it.

    A call on a session first waits for this client's earlier `submit_save`s of that session.

    `kv` and `into` hold one `(K, V)` pair for each layer, each `[kv_heads, n, head_dim]`, with or
    without a batch axis of 1. They may be torch, NumPy or CuPy tensors, strided or not. NumPy
    carries bfloat16 and fp8 as `ml_dtypes`, or as unsigned integers of that width. A `Paged` can
    take their place, and a model with no attention layers gives `None`.

    `media` is a list of `(start, end, hash)` that names images and other inputs that token ids do
    not identify. Pass it with every `tokens`. It may have 65,536 items, with hashes of up to 128
    bytes. Only new items are sent, and a list that grows from turn to turn is read only from where
    it has changed.

    With recurrent state, `lookup`, `plan` and `prefetch` give the position of the snapshot that a
    restore would load.
    """

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._link = binding.link
        self._call_seconds: deque[float] = deque(maxlen=_TIMED_CALLS)

    @property
    def spec(self) -> ModelSpec:
        """The spec that it was made with."""
        return self._binding.whole_spec

    def save(
        self,
        session_id: str | None,
        tokens: Tokens,
        kv: Kv | None = None,
        **options: Unpack[SaveOptions],
    ) -> Saved:
        """Store `tokens` as the session's history, and `kv` for as many of them as it holds.

        Returns once the history is durable and `kv` may be overwritten. Only what is not yet stored
        is sent. Tokens that extend the history are appended, and the version goes up. A shorter
        prefix of it changes nothing, not even the metadata. Tokens, media or a tokenizer that
        diverge from it raise `Conflict`. The options are:

        - `replace=True` makes any tokens the history.
        - `if_version` does so only if the session has that version. Otherwise anything but the
          history itself raises `Conflict`. Versions start at 1, also after a delete, and 0 means
          that the session must not exist. On a shared bucket they may jump.
        - `media` names images, and `metadata` is up to 16 MiB that are kept with the history.
        - `snapshots` maps positions to the recurrent state after so many tokens. Give one at each
          of the restore's `snapshot_at`, and one at the end of the turn. They may lie at any token,
          or with a `Paged` at any whole block, but other sessions hit only those at the end of a
          chunk.
        - `wait_for_s3` also waits until the history would survive the loss of this machine. In a
          fleet that is the default.
        - `began_at` is the `time.time()` at which the turn began. If the session has been deleted
          since, this raises `SessionNotFound` and stores nothing. The daemon's clock need not
          agree.
        - `output_tokens`, `stop` and `expected_return` help to decide what to keep. They are the
          reply's length, why it ended, and the seconds until the next turn.
        - `priority` is a weight on the worth of the session's KV, 1 by default, and `kv_ttl` is the
          idle seconds after which that KV is dropped. Both stay with the session.
        - `timeout` is in seconds.
        """
        return self._save(check_save(self._binding, session_id, tokens, kv, options))

    def submit_save(
        self,
        session_id: str | None,
        tokens: Tokens,
        kv: Kv | None = None,
        **options: Unpack[SaveOptions],
    ) -> Future[Saved]:
        """`save` without blocking. Leave `kv` as it is until the future is done.

        A session's saves are applied in order. A callback on the future runs on one of the client's
        threads while later saves go on, and may call the client, fork or close.
        """
        save = check_save(self._binding, session_id, tokens, kv, options)
        return save.submit(save.deadline.left_seconds)

    def restore(
        self,
        session_id: str | None,
        into: Kv | None,
        tokens: Tokens | None = None,
        prefill: Prefill | None = None,
        start: int = 0,
        limit: int | None = None,
        *,
        state: State | None = None,
        media: MediaList | None = None,
        timeout: float | None = None,
    ) -> Restored:
        """Fill `into` with the KV of the session's history, or of `tokens`, and return `Restored`.

        It goes from `start` to `limit`, or to the end of `into`. Earlier tokens stay untouched.

        `prefill(start, end)` writes into `into` the KV of what is not loaded. It runs on this
        thread, with all earlier tokens in place, and `timeout` does not bound it. Where a tier is
        slow, it is called in steps while later tokens load, so it must write no others. With both
        `tokens` and `prefill`, a restore succeeds even if the daemon is down.

        For a model with recurrent state, the hit ends at a snapshot, which is put in `state`. If
        nothing is loaded, `state` is undefined. `prefill` is then called in order, and pauses at
        each position that is worth a snapshot. If its first call is at `start`, it must set `state`
        itself. `by_tier` describes a hybrid's attention KV.
        """
        return self._restore(
            check_restore(
                self._binding,
                session_id,
                into,
                state,
                tokens,
                media,
                prefill,
                start,
                limit,
                timeout,
            )
        )

    def save_layers(
        self,
        session_id: str | None,
        tokens: Tokens,
        kv: Kv,
        **options: Unpack[SaveOptions],
    ) -> LayerSave:
        """`save` for KV that is yet to be computed: each layer is copied once it is announced.

        `timeout` bounds this call, and then `wait` afresh. Either may raise what `save` does.

        Only the start, up to an eighth of the host tier, overlaps with compute. The rest is copied
        in `wait`, as are snapshots, and everything for a remote worker.
        """
        save = check_save(self._binding, session_id, tokens, kv, options)
        return self._save_layers(save)

    def restore_layers(
        self,
        session_id: str | None,
        into: Kv | None,
        tokens: Tokens | None = None,
        *,
        start: int = 0,
        limit: int | None = None,
        state: State | None = None,
        media: MediaList | None = None,
        timeout: float | None = None,
    ) -> LayerRestore:
        """`restore` that returns early, so that early layers compute while later ones load.

        Only the end of the hit that is wholly in memory overlaps with compute. That is at most a
        quarter of the host tier, or three quarters of a GPU's pool. The rest is copied first, as is
        everything for a remote worker or a model with recurrent state.
        """
        restore = check_restore(
            self._binding, session_id, into, state, tokens, media, None, start, limit, timeout
        )
        return self._restore_layers(restore)

    def history(self, session_id: str, *, timeout: float | None = None) -> list[int]:
        """The session's token ids."""
        deadline = self._after_saves(
            check_name("session id", session_id), self._link.deadline(timeout)
        )
        prompt, _ = read_prompt(self._binding, session_id, deadline)
        return unpack_tokens(prompt.ids)

    def session(self, session_id: str, *, timeout: float | None = None) -> SessionInfo:
        """The session's history, with its version and metadata."""
        deadline = self._after_saves(
            check_name("session id", session_id), self._link.deadline(timeout)
        )
        found, prompt = read_history(self._binding, session_id, deadline)
        tokens = None if prompt is None else unpack_tokens(found.prompt.ids)
        media = [(item.start, item.end, item.hash) for item in found.prompt.media]
        return SessionInfo(found.version, found.tokenizer, tokens, media, found.metadata)

    def lookup(
        self,
        tokens: Tokens,
        *,
        session_id: str | None = None,
        media: MediaList | None = None,
        timeout: float | None = None,
    ) -> int:
        """How many leading tokens are stored. With `session_id`, all of that session's count.

        It moves nothing. A trusted local worker answers a sure miss without a call, so probe a
        daemon with `lookup([])`, which is always sent.
        """
        prompt = check_prompt(tokens, media, self._link.prompts.media_of(check_session(session_id)))
        deadline = self._after_saves(session_id, self._link.deadline(timeout))
        binding = self._binding
        if self._is_sure_miss(Spared.LOOKUP, session_id, prompt):
            binding.outcomes.asked(Question(session_id, prompt, 0, Contact.NEEDLESS, False))
            return 0

        def send() -> int:
            if self.spec.state:
                return ask_plan(binding, session_id, prompt, deadline).stored
            request = pb.LookupRequest()
            return ask(binding, request, pb.LookupResponse, session_id, prompt, deadline).tokens

        return self._asking(session_id, prompt, 0, send, bool)

    def prefetch(
        self,
        session_id: str | None,
        tokens: Tokens | None = None,
        *,
        media: MediaList | None = None,
        timeout: float | None = None,
    ) -> int:
        """Start to move stored KV into memory. Returns at once, with how many tokens are stored."""
        prompt = check_optional_prompt(self._binding, check_session(session_id), tokens, media)
        deadline = self._after_saves(session_id, self._link.deadline(timeout))
        if self._is_sure_miss(Spared.PREFETCH, session_id, prompt):
            return 0
        nodes = self._binding.last_numa_nodes or worker_nodes(None)
        request = pb.PrefetchRequest(gpu=self._binding.last_gpu, numa_nodes=nodes)
        send = partial(
            ask, self._binding, request, pb.PrefetchResponse, session_id, prompt, deadline
        )
        if not self.spec.state:
            return send().tokens
        request.limit = ask_plan(self._binding, session_id, prompt, deadline).stored
        if request.limit and self.spec.layers:
            send()
        if request.limit:
            request.binding.CopyFrom(self._binding.state_message(deadline))
            send()
        return request.limit

    def plan(
        self,
        session_id: str | None,
        tokens: Tokens | None = None,
        *,
        start: int = 0,
        media: MediaList | None = None,
        timeout: float | None = None,
    ) -> RestorePlan:
        """How long each way to restore should take. Moves and pins nothing."""
        prompt = check_optional_prompt(self._binding, check_session(session_id), tokens, media)
        start = check_count("start", start, 0, MAX_TOKENS)
        deadline = self._after_saves(session_id, self._link.deadline(timeout))

        def send() -> pb.PlanRestoreResponse:
            self._binding.message(deadline)
            began_at = time.monotonic()
            plan = ask_plan(self._binding, session_id, prompt, deadline, start)
            self._call_seconds.append(time.monotonic() - began_at)
            return plan

        plan = self._asking(session_id, prompt, start, send, lambda plan: plan.prefix > start)
        # The daemon times a load from its lease on. The call before that is much like this one.
        call_seconds = statistics.median_low(self._call_seconds.copy())
        return RestorePlan(
            stored=plan.stored,
            prefix=plan.prefix,
            prefix_seconds=plan.prefix_seconds + (call_seconds if plan.prefix > start else 0),
            load_seconds=plan.load_seconds + call_seconds,
            recompute_seconds=plan.recompute_seconds,
            split_seconds=plan.split_seconds + call_seconds,
            snapshot_at=tuple(plan.snapshot_at),
        )

    def report(
        self,
        *,
        slots: int | None = None,
        kv_bytes: int | None = None,
        prefills: Prefills = (),
        busy: float | None = None,
        timeout: float | None = None,
    ) -> None:
        """Say what this worker can hold, and feed the cost model.

        `slots` is its batch limit and `kv_bytes` its KV memory, which `admit` hands out. They stand
        until they are reported again, or the client closes or dies.

        `prefills` holds `(start, end, seconds)`; `restore` reports those that it calls by itself.
        `busy` is the share of this worker's compute that is taken, from 0 to 1, and counts for a
        minute.

        A model's capacity is the sum over the workers that report under its name, of which rank 0
        speaks for all ranks. A limit that is left out does not bind, and 0 withdraws the worker. It
        needs the `trusted` role. Each request of a recurrent model also takes one state out of
        `kv_bytes`, which `Ticket.tokens` leaves out.
        """
        deadline, timings = self._link.deadline(timeout), check_prefills(prefills)
        busy = None if busy is None else check_number("busy", busy, high=1.0)
        # A request takes a slot on every rank, so the first speaks for all.
        if (offer := check_offer(self.spec, slots, kv_bytes)) and self.spec.rank == 0:
            self._link.keepalive.offer(offer, deadline)
        if timings or busy is not None or not offer:
            self._binding.timings.send(self._binding.message(deadline), timings, busy, deadline)

    def admit(
        self,
        session_id: str,
        tokens: int,
        *,
        output_tokens: int = 0,
        priority_class: str | None = None,
        images: bool = False,
        tenant: str | None = None,
        returning: bool = False,
        on_wait: OnWait | None = None,
        timeout: float | None = None,
    ) -> Ticket:
        """Hold a slot, and KV memory for `tokens` of prompt and `output_tokens` of reply.

        Waits in the queue for up to `timeout`, and calls `on_wait(place, seconds)` there about
        twice a second. Raises `Overloaded` if it gets no slot. Use the ticket in a `with`.

        `priority_class` is "premium", "paid" or "free", and at most that of the tenant's plan.
        `images` says that a fallback model must take images. A trusted caller may name a `tenant`.
        `returning` says that the session is under way, though only other nodes have served it.

        A `timeout` of 0 does not wait in the queue. The daemon always gets at least a second to
        answer, and at most the client's time-out. A request that is larger than any worker's memory
        raises `InvalidArgument`.
        """
        request = check_admit(
            self.spec, session_id, tokens, output_tokens, priority_class, images, tenant, returning
        )
        return Ticket._admit(self._link, request, on_wait, timeout)

    def drop(self, session_id: str, *, timeout: float | None = None) -> bool:
        """Forget the session's KV, except what others share. Says whether the session exists."""
        return self._forget(session_id, False, timeout)

    def delete(self, session_id: str, *, timeout: float | None = None) -> bool:
        """`drop`, and forget the history too. Says whether the session existed."""
        return self._forget(session_id, True, timeout)

    def _save(self, save: SaveCall) -> Saved:
        self._after_saves(save.session_id, save.deadline)
        return save.run()

    def _restore(self, restore: RestoreCall) -> Restored:
        # If the wait takes all the time, the restore fails or rebuilds as in any other outage.
        with contextlib.suppress(Unavailable):
            self._after_saves(restore.session_id, restore.deadline)
        try:
            result = restore.run()
        except (Unavailable, Overloaded):
            restore.report(None)
            raise
        restore.report(result)
        return result

    def _save_layers(self, save: SaveCall) -> LayerSave:
        self._after_saves(save.session_id, save.deadline)
        return LayerSave(save)._opened()

    def _restore_layers(self, restore: RestoreCall) -> LayerRestore:
        try:
            self._after_saves(restore.session_id, restore.deadline)
            return LayerRestore(restore)._opened()
        except (Unavailable, Overloaded):
            restore.report(None)
            raise

    def _asking(
        self,
        session_id: str | None,
        prompt: Prompt | None,
        start: int,
        send: Callable[[], _Answer],
        is_hit: Callable[[_Answer], bool],
    ) -> _Answer:
        """Makes a call whose caller may go on to compute the prompt, with no restore."""
        if prompt is None:
            return send()
        asked = self._binding.outcomes.asked
        try:
            answer = send()
        except (Unavailable, Overloaded):
            asked(Question(session_id, prompt, min(start, len(prompt)), Contact.OUTAGE, False))
            raise
        asked(Question(session_id, prompt, start, Contact.ANSWERED, is_hit(answer)))
        return answer

    def _after_saves(self, session_id: str | None, deadline: Deadline) -> Deadline:
        self._link.save_queue.wait_for(session_id, deadline)
        return deadline

    def _is_sure_miss(self, spared: Spared, session_id: str | None, prompt: Prompt | None) -> bool:
        """A prompt without a whole chunk is always sent, so it can probe the daemon."""
        is_probe = prompt is None or len(prompt) < self.spec.chunk_tokens
        return not is_probe and self._binding.is_sure_miss(spared, session_id, prompt)

    def _forget(self, session_id: str, history: bool, timeout: float | None) -> bool:
        deadline = self._after_saves(
            check_name("session id", session_id), self._link.deadline(timeout)
        )
        self._link.prompts.forget(self._binding.known_as(session_id))
        request = pb.ForgetRequest(session=session_id, history=history, tenant=self._binding.tenant)
        return self._link.channel.call(request, pb.ForgetResponse, deadline).existed
