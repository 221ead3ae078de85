"""The scheduler's side: it decides what is loaded and saved, and no daemon holds up its step."""

import itertools
import math
import os
import time
import weakref
from concurrent.futures import wait
from typing import Any

from kvtier import Error, ModelSpec
from kvtier.core.owners import Owner, read_secret
from kvtier.core.spec import is_state
from kvtier.engines.vllm.daemon import DaemonClient
from kvtier.engines.vllm.geometry import KvCacheGeometry
from kvtier.engines.vllm.log import log, warn_rarely
from kvtier.engines.vllm.messages import (
    BlockTransfer,
    HandshakeMetadata,
    LoadJob,
    SnapshotBlocks,
    StepMetadata,
    Tables,
    WorkerMetadata,
)
from kvtier.engines.vllm.outcomes import RequestOutcomes
from kvtier.engines.vllm.scheduler import handoffs
from kvtier.engines.vllm.scheduler.capacity import capacity
from kvtier.engines.vllm.scheduler.hooks import WorkerRpc
from kvtier.engines.vllm.scheduler.lockstep import Lockstep, SharedLookups
from kvtier.engines.vllm.scheduler.lookups import Lookups
from kvtier.engines.vllm.scheduler.origins import UNKNOWN, BlockOrigins, KvOrigin, Origins
from kvtier.engines.vllm.scheduler.pauses import possible_pauses
from kvtier.engines.vllm.scheduler.requests import (
    Lookup,
    RequestState,
    may_read_cache,
    names_media_by_content,
    read_request_owner,
)
from kvtier.engines.vllm.scheduler.saves import OnStored, PendingSaves
from kvtier.engines.vllm.scheduler.shares import assign, warn_if_apart
from kvtier.engines.vllm.scheduler.snapshots import HeldState, Snapshots
from kvtier.engines.vllm.scheduler.stops import StopReasons
from kvtier.engines.vllm.settings import ConnectorSettings
from kvtier.engines.vllm.worker.timing import is_worth_timing

# A request with no more tokens than this to go saves its prompt and its reply in one.
_SHORT_REPLY_TOKENS = 16
# So does any, while vLLM has this share of its blocks free and is far from preempting.
_ROOMY_SHARE = 0.25
# A lookup mostly answers within this, and a step that it misses costs its request far more.
_ANSWER_SECONDS = 0.002
# A snapshot that is fewer tokens past vLLM's own hit does not make up for the step of its load.
_MIN_GAIN_TOKENS = 16


class ConnectorScheduler:
    def __init__(
        self,
        vllm_config: Any,
        settings: ConnectorSettings,
        geometry: KvCacheGeometry,
        manager: Any,
        workers: WorkerRpc,
        *,
        has_others: bool,
    ) -> None:
        """`has_others` says that it is one of several in a `MultiConnector`."""
        self._has_others = has_others
        self._settings = settings
        self._secret = read_secret(os.environ)
        self._geometry = geometry
        self._manager = manager
        transfer = vllm_config.kv_transfer_config
        self._loads_kv, self._saves_kv = transfer.is_kv_consumer, transfer.is_kv_producer
        if vllm_config.aux_output_config.enabled:
            log.info("kvtier only saves, since vLLM knows no routed experts of a loaded token")
            self._loads_kv = False
        # Engines that spread their experts take their steps together, idle or not.
        self._steps_alone = vllm_config.parallel_config.data_parallel_size == 1
        self._names_media = names_media_by_content(vllm_config)
        self._stops = StopReasons(vllm_config.model_config)
        self._smallest_block = min(geometry.group_tokens.values())
        takes_snapshots = geometry.state is not None and self._saves_kv
        self._snapshots = Snapshots(manager, geometry) if takes_snapshots else None
        self._may_pause = takes_snapshots and vllm_config.scheduler_config.enable_chunked_prefill
        shards: list[HandshakeMetadata] = workers.call("handshake")
        self._daemon = DaemonClient(settings, copies=False)
        warn_if_apart(self._daemon.identify(), shards)
        assignments = assign(shards)
        workers.call("take_assignment", assignments)
        shares = [(at, it) for one in assignments.values() for at, it in one.shares.items()]
        self.shares = shares
        self.on_loaded: OnStored | None = None
        self.origins = Origins(workers)
        self.block_origins = BlockOrigins(manager, geometry)
        lookups = Lookups(self._daemon, geometry, shares)
        self._lookups: Lookups | SharedLookups = lookups
        self._patience_seconds = settings.lookup_timeout
        self._tracked: dict[str, RequestState] = {}
        self._loads: list[LoadJob] = []
        self._load_numbers = itertools.count()
        self._waits_until = math.inf
        self._arrived: list[RequestState] = []
        self.loading: weakref.WeakSet[Any] = weakref.WeakSet()
        """The requests that got blocks for a load and have not run since, aborted ones too."""
        self.saves = PendingSaves(manager.block_pool, len(shards), self.origins)
        chunks = min((it.spec for _, it in shares), key=lambda it: (is_state(it), it.rank))
        client = self._daemon.client if workers.peers.is_first else None
        self._outcomes = RequestOutcomes(vllm_config, client, chunks, loads_kv=self._loads_kv)
        self._lockstep: Lockstep | None = None
        if workers.peers:
            shared = self._lookups = SharedLookups(lookups, is_first=workers.peers.is_first)
            self._lockstep = Lockstep(
                vllm_config, workers, shared, self.origins, self.saves, self._outcomes
            )
            # The ranks' clocks would disagree on when to give up.
            self._patience_seconds = math.inf
        if workers.peers.is_first:
            first = min((it.shard for _, it in shares), key=lambda it: (is_state(it), it.rank))
            self._offer_capacity(vllm_config, first)

    def _offer_capacity(self, vllm_config: Any, spec: ModelSpec) -> None:
        """For `admit`. The client repeats it by itself, to a daemon that is down or restarts."""
        log.info("kvtier keeps this engine's KV under the model name %s", spec.name)
        blocks = len(self._manager.block_pool.blocks)
        served, kv_bytes = capacity(vllm_config, self._geometry, blocks, spec)
        try:
            self._daemon.cache(served).report(
                slots=vllm_config.scheduler_config.max_num_seqs,
                kv_bytes=kv_bytes,
                timeout=self._settings.lookup_timeout,
            )
        except Error as error:
            log.info("kvtier has not taken this engine's capacity: %s", error)

    @property
    def loads_kv(self) -> bool:
        return bool(self._loads_kv)

    @property
    def is_idle(self) -> bool:
        return not self._tracked

    def add(self, request: Any) -> None:
        # Ids do not identify embeddings, and a streamed input is cut back as it goes on.
        is_cached = request.prompt_embeds is None and not request.resumable
        if request.mm_features and not self._names_media:
            is_cached = False
            warn_rarely(
                "kvtier keeps no KV for prompts with media, which vLLM does not hash while both "
                "prefix caching and mm_processor_cache_gb are off"
            )
        owner, complaint = read_request_owner(request, self._secret)
        is_cached = is_cached and owner is not None
        tracked = RequestState(request, owner or Owner(), is_cached, complaint)
        tracked.is_prefiller, tracked.awaited = (
            handoffs.is_prefiller(request),
            self._awaited(tracked),
        )
        self._tracked[request.request_id] = tracked
        # Requests also arrive in the midst of an update, which is no time to read the weights.
        origin = self.origins.known(request.lora_request, tracked.arrived_at)
        if self._could_gain(tracked, 0):
            self._arrived.append(tracked)
        if origin is not None and self._needs_lookup(tracked, 0):
            self._hit(tracked, origin)

    def _awaited(self, tracked: RequestState) -> handoffs.Handoff | None:
        """A proxy that asks both engines at once has no handoff to pass, so the most is awaited."""
        request = tracked.request
        handoff = handoffs.read_handoff(request)
        if self._is_left_to_others(request):
            return None
        if handoff is None and handoffs.expects_remote_prefill(request):
            position = handoffs.handoff_position(request.num_prompt_tokens, self._geometry)
            handoff = handoffs.Handoff(position, tracked.session is not None)
        return handoff if handoff is not None and handoff.tokens > 0 else None

    def _is_left_to_others(self, request: Any) -> bool:
        """vLLM takes the first connector's hit, however short, and waits for every lookup."""
        return self._has_others and handoffs.expects_remote_prefill(request)

    def may_load(self, request: Any) -> bool:
        tracked = self._tracked.get(request.request_id)
        return tracked is not None and not tracked.has_blocks and self._could_gain(tracked, 0)

    def match(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens to load beyond vLLM's own hit. None means to ask again."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            return 0
        tracked.loaded_tokens = 0
        # With blocks already, its load has just failed. This connector's would fail again.
        if tracked.has_blocks and tracked.is_own_load:
            return 0
        tracked.preemptions, tracked.local_tokens = -1, local_tokens
        if tracked.is_prefiller:
            self._pause_at(tracked, ())
        if not self._needs_lookup(tracked, local_tokens):
            return 0
        origin = self.origins.current(request.lora_request, tracked.arrived_at)
        if (hit := self._hit(tracked, origin)) is None and self._await_answer(tracked):
            hit = self._hit(tracked, origin)
        if hit is None:
            return None
        if self._geometry.state is not None and (
            not self._could_gain(tracked, local_tokens) or hit < local_tokens + _MIN_GAIN_TOKENS
        ):
            return 0
        return max(hit - local_tokens, 0)

    def pauses_of(self, request: Any) -> list[int]:
        tracked = self._tracked.get(request.request_id)
        return [] if tracked is None else tracked.pauses

    def _await_answer(self, tracked: RequestState) -> bool:
        """Only a lookup that has just begun is waited for, and all of a step share one wait."""
        if (lookup := tracked.lookup) is None or lookup.answer is None or self._lockstep:
            return False
        now = time.monotonic()
        self._waits_until = min(self._waits_until, now + _ANSWER_SECONDS)
        seconds = min(self._waits_until, lookup.asked_at + _ANSWER_SECONDS) - now
        return seconds > 0 and bool(wait([lookup.answer], seconds).done)

    def _needs_lookup(self, tracked: RequestState, local_tokens: int) -> bool:
        """Its answer also says where to pause for snapshots."""
        if self._is_left_to_others(tracked.request):
            return False
        is_long = tracked.request.num_tokens > local_tokens + _MIN_GAIN_TOKENS
        may_pause = self._may_pause and tracked.is_cached and is_long
        return bool(may_pause) or self._could_gain(tracked, local_tokens)

    def _could_gain(self, tracked: RequestState, local_tokens: int) -> bool:
        """A lookup costs the request a step, so none is awaited that can't lengthen its hit."""
        request, geometry = tracked.request, self._geometry
        if not (self._loads_kv and tracked.is_cached and may_read_cache(request)):
            return False
        if self._is_left_to_others(request):
            return False
        last = self.saves.last(tracked.queue_key)
        if tracked.session is not None and last and 0 < last.transfer.end <= local_tokens:
            return False
        block = geometry.block_tokens if geometry.state is None else geometry.state.unit_tokens
        total: int = request.num_tokens
        longest = min(total - total % block, total - 1) - geometry.dropped_tokens
        return longest - local_tokens >= block

    def _hit(self, tracked: RequestState, origin: KvOrigin) -> int | None:
        if origin is UNKNOWN:
            return 0
        timeout_seconds, now = self._settings.lookup_timeout, time.monotonic()
        lookup, length = tracked.lookup, tracked.request.num_prompt_tokens
        if lookup is None or (lookup.origin, lookup.prompt_tokens) != (origin, length):
            lookup = tracked.lookup = Lookup(origin, length, now + self._patience_seconds)
        if lookup.answer is None:
            if not self._lookups.is_up:
                return 0
            # What the last turn, or the run before a preemption, is still saving would be missed.
            is_saving = self.saves.last(tracked.queue_key) is not None
            if now < lookup.give_up_at and (is_saving or self._lookups.is_full):
                return None
            if self._lookups.is_full:
                return 0
            sequence, limit = tracked.sequence(origin), self._longest_hit(tracked.request)
            wait_seconds = 0.0
            if tracked.awaited is not None:
                limit = min(limit, tracked.awaited.tokens)
                wait_seconds = self._settings.handoff_timeout
            lookup.answer = self._lookups.start(sequence, limit, timeout_seconds, wait_seconds)
            lookup.sequence = sequence
            lookup.asked_at, lookup.give_up_at = now, now + wait_seconds + self._patience_seconds
        if not lookup.answer.done():
            return None if now < lookup.give_up_at else 0
        tokens, snapshot_at, _ = lookup.answer.result()
        self._pause_at(tracked, snapshot_at)
        return tokens

    def _pause_at(self, tracked: RequestState, positions: tuple[int, ...]) -> None:
        request, geometry = tracked.request, self._geometry
        if self._may_pause and tracked.is_cached:
            if tracked.is_prefiller:
                positions += (handoffs.handoff_position(request.num_prompt_tokens, geometry),)
            tracked.pauses = possible_pauses(request, positions, geometry)

    def _longest_hit(self, request: Any) -> int:
        """The last token is left to the engine, which needs its logits."""
        # After a preemption, vLLM would take a few tokens of the reply for drafts, and go on from
        # the state after the first of them.
        state = self._geometry.state
        drafts = state.draft_tokens if state is not None and request.num_output_tokens else 0
        return max(int(request.num_tokens) - 1 - (drafts and drafts + 1), 0)

    def allocated(self, request: Any, blocks: Any, load_tokens: int) -> None:
        """Called again when the request goes on after its load."""
        if (tracked := self._tracked.get(request.request_id)) is None:
            return
        if tracked.has_blocks:
            if not tracked.is_own_load:
                tracked.foreign_tokens = request.num_computed_tokens
            return
        lookup = tracked.lookup
        self._drop_lookup(tracked)
        tracked.preemptions, tracked.has_computed = request.num_preemptions, False
        tracked.is_own_load, tracked.foreign_tokens = bool(load_tokens), 0
        if self._has_others and not load_tokens:
            # Another connector may fill these blocks, and vLLM then shares them at once.
            origin = self._vouched_origin(tracked)
            self.block_origins.mark(request, tracked.local_tokens, request.num_tokens, origin)
        if load_tokens and lookup is not None:
            tables, end = blocks.get_block_ids(), tracked.local_tokens + load_tokens
            starts = tuple(max(start, tracked.local_tokens) for start in self._starts(tables))
            snapshot = None if self._geometry.state is None else (end, self._last(tables, end))
            transfer = BlockTransfer(tracked.sequence(lookup.origin), tables, starts, end, snapshot)
            tracked.loaded_tokens = end
            number = next(self._load_numbers)
            self._loads.append(LoadJob(number, request.request_id, transfer, tracked.local_tokens))
            self.loading.add(request)
            self.block_origins.mark(request, tracked.local_tokens, end, lookup.origin)
            tracked.handed_tokens = end
        self._outcomes.allocated(tracked, lookup, self._could_gain(tracked, tracked.local_tokens))
        tracked.awaited = None

    def _vouched_origin(self, tracked: RequestState) -> KvOrigin:
        """This engine's, if the prefiller has computed the same prompt with the same weights."""
        request = tracked.request
        handoff, left_out = handoffs.read_handoff(request), max(self._geometry.unsettled_tokens, 1)
        if handoff is None or handoff.prompt_tokens < request.num_prompt_tokens - left_out:
            return UNKNOWN
        origin = self.origins.current(request.lora_request, tracked.arrived_at)
        proof = handoffs.proof_of(tracked.sequence(origin), handoff.prompt_tokens)
        return origin if proof == handoff.proof else UNKNOWN

    def take_blocks(self, request: Any) -> None:
        """From a request whose load has ended. It is looked up anew."""
        self._manager.free(request)
        self.loading.discard(request)
        request.num_computed_tokens = 0
        if (tracked := self._tracked.get(request.request_id)) is not None:
            tracked.preemptions = -1

    def forget_kv(self) -> None:
        """The workers' KV is about to be unmapped."""
        self.block_origins.forget()
        for tracked in self._tracked.values():
            tracked.is_mixed = True

    def drop_reserves(self) -> None:
        """Frees the blocks in which running requests keep a snapshot."""
        if self._snapshots is not None:
            self._snapshots.drop_reserves()

    def _drop_lookup(self, tracked: RequestState) -> None:
        lookup, tracked.lookup = tracked.lookup, None
        if lookup is not None and lookup.answer is not None:
            lookup.answer.cancel()

    def build_metadata(self, scheduler_output: Any) -> StepMetadata:
        """Comes before vLLM adds this step's tokens to `num_computed_tokens`."""
        ended_loads = self._lockstep.exchange() if self._lockstep else []
        prefills, self._waits_until = [], math.inf
        chunk, stride = self._geometry.chunk_tokens, self._geometry.stride_tokens
        self.block_origins.forget_encoded(scheduler_output.free_encoder_mm_hashes)
        snapshots, drafts = self._snapshots, scheduler_output.scheduled_spec_decode_tokens
        is_roomy = snapshots is not None and self._is_roomy()
        for owner, state in snapshots.begin_step(is_roomy) if snapshots else ():
            self._save(owner, state.position, None, state)
        for request_id, scheduled in scheduler_output.num_scheduled_tokens.items():
            if (tracked := self._tracked.get(request_id)) is None:
                continue
            request = tracked.request
            start, known = request.num_computed_tokens, request.num_tokens
            origin = self._follow(tracked, start, start + scheduled)
            for number in scheduler_output.scheduled_encoder_inputs.get(request_id, ()):
                identifier = request.mm_features[number].identifier
                self.block_origins.note_encoded(identifier, origin.weights)
            # Past the known tokens lie drafts, and samples that are still on their way.
            end = min(start + scheduled, known)
            is_prefill = end - start > 1
            if is_prefill:
                prefills.append((start, end))
            if snapshots is not None and tracked.is_cached and not tracked.is_mixed:
                drafted = len(drafts.get(request_id, ()))
                if held := snapshots.follow(tracked, scheduled, drafted, is_roomy):
                    self._save(tracked, held.position, None, held)
            is_replying = end == known
            end -= self._geometry.unsettled_tokens
            unsaved = end - tracked.saved_tokens
            if tracked.is_prefiller and is_replying and snapshots is None:
                # With the last pass, and not a step later, since a decoder will wait for it.
                self._hand_off(tracked, end - end % self._geometry.block_tokens)
            elif unsaved >= chunk and (
                unsaved >= stride or (is_replying and self._may_lose_prompt(tracked))
            ):
                self._save(tracked, end - end % chunk, None)
        if snapshots is not None:
            self._mark_states(scheduler_output.kv_connector_block_state.boundary_state_offloads)
        if self._arrived:
            self._prefetch_queued()
        loads, self._loads = self._loads, []
        if self._lockstep:
            self._lockstep.follow(loads)
        total = scheduler_output.total_num_scheduled_tokens
        timed = prefills if is_worth_timing(prefills, total) else []
        weights = (self.origins.known(None, 0) or UNKNOWN).weights
        is_idle = self.is_idle and self._steps_alone
        copies = snapshots.take_copies() if snapshots else []
        saves = self.saves.take_ready()
        return StepMetadata(loads, saves, timed, total, weights, is_idle, ended_loads, copies)

    def _hand_off(self, tracked: RequestState, end: int) -> None:
        if not tracked.has_handed_off:
            tracked.has_handed_off = True
            self._save(tracked, end, None)

    def _is_roomy(self) -> bool:
        pool = self._manager.block_pool
        return bool(pool.get_num_free_blocks() >= _ROOMY_SHARE * len(pool.blocks))

    def _may_lose_prompt(self, tracked: RequestState) -> bool:
        """Whether a preemption may well come, and cost the request a chunk of its prompt."""
        request = tracked.request
        outputs = request.num_output_tokens
        return bool(
            request.num_tokens - outputs - tracked.saved_tokens >= self._geometry.chunk_tokens
            and request.max_tokens - outputs > _SHORT_REPLY_TOKENS
            and not self._is_roomy()
        )

    def _follow(self, tracked: RequestState, start: int, end: int) -> KvOrigin:
        """Notes what computes these tokens, and whether the same has computed those before."""
        request, size = tracked.request, self._smallest_block
        origin = self.origins.current(request.lora_request, tracked.arrived_at)
        if not tracked.has_computed:
            self.loading.discard(request)
            self._outcomes.started(tracked, start, origin)
            tracked.has_computed, tracked.origin = True, origin
            tracked.saved_tokens = start - start % self._geometry.chunk_tokens
            # vLLM copies a hit that ends within a block into a new one, which bears no mark.
            is_loaded = start == tracked.loaded_tokens
            if self.on_loaded is not None and is_loaded and start:
                self.on_loaded(request, origin, tracked.sequence(origin), start)
            is_exact = is_loaded or start == tracked.foreign_tokens
            whole = start if is_exact else start - start % self._geometry.block_tokens
            tracked.is_mixed = origin is UNKNOWN or not self.block_origins.are_of(
                request, whole, origin
            )
            if whole < start and self.origins.have_changed:
                tracked.is_mixed = True
        elif origin != tracked.origin and not tracked.is_mixed:
            tracked.is_mixed = True
            # Drafts that are still in flight may be rejected, and their tokens computed again.
            start = max(start - request.num_in_flight_tokens, 0)
        elif (start - 1) // size == (end - 1) // size:
            return origin
        self.block_origins.mark(request, start, end, UNKNOWN if tracked.is_mixed else origin)
        return origin

    def _mark_states(self, cached: dict[str, list[tuple[int, int, int]]]) -> None:
        """Takes the states that vLLM has newly cached, by request."""
        for request_id, states in cached.items():
            tracked = self._tracked.get(request_id)
            if tracked is not None and tracked.has_computed:
                origin = UNKNOWN if tracked.is_mixed else tracked.origin
                for _, block_id, _ in states:
                    self.block_origins.mark_state(block_id, origin)

    def _prefetch_queued(self) -> None:
        """A hit that has to queue can come up from the slow tiers in that time."""
        arrived, self._arrived = self._arrived, []
        for tracked in arrived:
            if (lookup := tracked.lookup) is None or (answer := lookup.answer) is None:
                continue
            if not answer.done():
                self._arrived.append(tracked)
            elif answer.result().tokens > tracked.local_tokens:
                sequence = tracked.sequence(lookup.origin)
                self._lookups.prefetch(sequence, self._settings.lookup_timeout)

    def response(self, request: Any) -> dict[str, Any]:
        """The `kv_transfer_params` for the caller of a request that has ended."""
        if (tracked := self._tracked.get(request.request_id)) is None:
            return {}
        parameters = {"kvtier_error": tracked.complaint} if tracked.complaint else {}
        if not tracked.is_prefiller:
            return parameters
        tokens = tracked.handed_tokens if self._lookups.is_up else 0
        handoff = handoffs.Handoff(tokens, tracked.session is not None, request.num_prompt_tokens)
        is_sound = tracked.has_computed and not (tracked.is_mixed or request.num_nans_in_logits)
        if self._has_others and is_sound and tracked.is_cached:
            proof = handoffs.proof_of(tracked.sequence(tracked.origin), handoff.prompt_tokens)
            handoff = handoff._replace(proof=proof)
        return parameters | handoffs.response(request, handoff)

    def finished(self, request: Any) -> None:
        if (tracked := self._tracked.pop(request.request_id, None)) is None:
            return
        self._drop_lookup(tracked)
        stop = self._stops.of(request)
        is_running = tracked.has_blocks and tracked.has_computed
        if stop == "error" or not (is_running or request.num_output_tokens):
            if self._snapshots is not None:
                self._snapshots.forget(tracked)
            if tracked.session is not None and handoffs.bare_tokens(request):
                # Only a history lets a delete find what the prefiller has saved.
                origin = self.origins.known(request.lora_request, tracked.arrived_at)
                tracked.origin, tracked.awaited = origin or tracked.origin, None
                self._save(tracked, 0, stop)
            return
        computed = request.num_computed_tokens - request.num_in_flight_tokens if is_running else 0
        end = max(min(computed, request.num_tokens) - self._geometry.unsettled_tokens, 0)
        end -= end % self._geometry.block_tokens
        state = self._snapshots.finish(tracked) if self._snapshots else None
        self._save(tracked, end if state is None else max(end, state.position), stop, state)

    def _save(
        self, tracked: RequestState, end: int, stop: str | None, state: HeldState | None = None
    ) -> None:
        tracked.saved_tokens = max(tracked.saved_tokens, end - end % self._geometry.chunk_tokens)
        # A prefiller's reply is thrown away, and the decoder's may differ from its first token on.
        is_wanted = not (tracked.is_prefiller and tracked.request.num_output_tokens)
        if self._saves_kv and tracked.is_cached and is_wanted:
            is_sound = not (tracked.is_mixed or tracked.request.num_nans_in_logits)
            self._add_save(tracked, end if is_sound else 0, stop, state if is_sound else None)
        if state is not None and self._snapshots is not None:
            self._snapshots.release(state)

    def _add_save(
        self, tracked: RequestState, end: int, stop: str | None, state: HeldState | None
    ) -> None:
        request = tracked.request
        if state is None:
            end = end if self._geometry.parts else 0
            if not end and (tracked.session is None or stop is None):
                return
        tables: Tables = self._manager.get_block_ids(request.request_id) if end else ()
        starts = self._starts(tables) if end else (0,) * len(self._geometry.parts)
        held = [
            block
            for part, start in zip(self._geometry.parts, starts, strict=True)
            for group in (part.groups if end else ())
            for table in part.stored_tables(tables[group])
            for block in table[start // part.span_tokens : end // part.span_tokens]
        ]
        snapshot = None
        if state is not None:
            blocks = self._last(tables, state.position)
            blocks |= {group: block.block_id for group, block in state.blocks.items()}
            # A window may have slid past it since.
            if self._manager.block_pool.null_block.block_id not in blocks.values():
                snapshot = state.position, blocks
                held += blocks.values()
        transfer = BlockTransfer(tracked.sequence(tracked.origin), tables, starts, end, snapshot)
        self.saves.add(tracked, transfer, held, stop)
        if snapshot is not None or self._geometry.state is None:
            tracked.handed_tokens = max(tracked.handed_tokens, end)

    def _last(self, tables: Tables, position: int) -> SnapshotBlocks:
        """The blocks of the last token before this position."""
        sizes = self._geometry.group_tokens.items()
        return {group: tables[group][(position - 1) // size] for group, size in sizes}

    def _starts(self, tables: Tables) -> tuple[int, ...]:
        """For each part, the first token that has blocks. Earlier ones have vLLM's null block."""
        null = self._manager.block_pool.null_block.block_id
        return tuple(
            part.first_stored(max(tables[group].count(null) for group in part.groups))
            for part in self._geometry.parts
        )

    def update(self, worker_metadata: WorkerMetadata) -> None:
        self.origins.refresh(worker_metadata)
        self.saves.complete(worker_metadata.saves)
        self._outcomes.loaded(worker_metadata)

    def close(self) -> None:
        self._lookups.close()
        self._daemon.close()
