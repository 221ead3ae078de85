"""A scripted paged engine, which calls the connector as vLLM 0.32 does.

A token's KV is a function of all ranks' weights, the adapter, the shard, the layer and the prompt
so far. Blocks are poisoned when they are handed out, and each pass checks every byte that it would
attend to. Only a request that `may_mix` gets past KV of other weights, and then writes garbage.
A recurrent layer's block holds the same for one token, the last that a pass has given it.
"""

import functools
import itertools
import pickle
import time
import zlib
from collections import deque
from types import SimpleNamespace

import numpy as np
import torch

from tests.engines.vllm import stubs
from tests.engines.vllm.blocks import Manager, Pool, first_needed
from tests.engines.vllm.configs import BLOCK, MLA, engine_config, full, is_recurrent, pool_config
from tests.engines.vllm.models import LoraManager, Model
from tests.support.daemon import wait_until

POISON, MIXED = -1, -2
TOKEN_SECONDS = 0.002
LAYERS = 2
_ids = itertools.count()


class Clock:
    """Only forward passes take time."""

    now = 0.0


def sent(message):
    return pickle.loads(pickle.dumps(message))


class Request:
    def __init__(self, prompt, outputs, session=None, *, lora=None, images=(), **fields):
        self.request_id = f"request-{next(_ids)}"
        self.all_token_ids, self.states = list(prompt), []
        self.kv_transfer_params = None if session is None else {"session_id": session}
        self.lora_request = lora
        self.mm_features = [
            SimpleNamespace(identifier=name, mm_position=SimpleNamespace(offset=at, length=count))
            for at, count, name in images
        ]
        self.cache_salt = self.prompt_embeds = self.stop = self.prefill_stats = None
        self.resumable = self.skip_reading_prefix_cache = self.is_loading = self.may_mix = False
        self.arrival_time = time.time()
        self.num_computed_tokens = self.num_in_flight_tokens = self.num_output_tokens = 0
        self.num_preemptions = self.num_nans_in_logits = self.num_stale_output_tokens = 0
        self.num_prompt_tokens = len(prompt)
        vars(self).update(fields)
        self.max_tokens = outputs
        self.promised = self.computed = 0
        """The tokens that the connector has offered to load, and those that passes have run."""
        self._images = images
        self.extend_states()

    @property
    def num_tokens(self):
        return len(self.all_token_ids)

    @property
    def status(self):
        return SimpleNamespace(name="WAITING_FOR_REMOTE_KVS" if self.is_loading else "OTHER")

    def get_finished_reason(self):
        return self.stop

    def extend_states(self):
        for at in range(len(self.states), self.num_tokens):
            seen = [name for start, count, name in self._images if start <= at < start + count]
            # The stored sample in tests/compat holds bytes that were made this way.
            inputs = f"{self.all_token_ids[at]} {seen} None {self.cache_salt}"
            self.states.append(zlib.crc32(inputs.encode(), self.states[-1] if at else 0))


class Rank:
    def __init__(self, config, specs, blocks, shard, replicas, names):
        self.shard, self.specs, self.names = shard, specs, names
        self.model, self.draft = Model((*shard, replicas, names)), Model("draft")
        self.model_runner = SimpleNamespace(lora_manager=LoraManager())
        # As in vLLM, the groups lie over one another, and a block belongs to one at a time.
        slots = max(1 if is_recurrent(spec) else spec.block_size for spec in specs)
        self.memory = np.full((LAYERS, blocks, slots), POISON, np.int64)
        tensors = {
            name: torch.from_numpy(self.memory[at].view(np.uint8)).unflatten(1, (1, -1, 8))
            for group in names
            for at, name in enumerate(group)
        }
        self.pool_config = pool_config(specs, names, blocks, replicas)
        self.connector = stubs.package.KvtierConnector(config, stubs.Role.WORKER, self.pool_config)
        self.connector.register_kv_caches(tensors)

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return self.draft

    def add_lora(self, request):
        return self.model_runner.lora_manager.add_adapter(request)

    def sleep(self):
        self.memory[:] = POISON

    def wake_up(self):
        pass

    synchronize_device = reset_encoder_cache = wake_up

    def forward(self, request, tables, start, end, weights):
        if request.lora_request:
            weights += str(self.add_lora(request.lora_request))
        states = np.array(request.states[:end], np.int64)
        for spec, table, names in zip(self.specs, tables, self.names, strict=True):
            at = np.arange(first_needed(spec, start), end)
            if is_recurrent(spec):
                at = at[(at < start) | (at == end - 1)]
            blocks = np.array(table)[at // spec.block_size]
            slots = at % (1 if is_recurrent(spec) else spec.block_size)
            old, new = at < start, at >= start
            for layer, name in enumerate(names):
                kv = states[at] ^ zlib.crc32(f"{weights} {self.shard} {name}".encode())
                found = self.memory[layer, blocks[old], slots[old]]
                wrong = at[old][found != kv[old]]
                assert request.may_mix or not wrong.size, f"wrong KV at {wrong}"
                self.memory[layer, blocks[new], slots[new]] = MIXED if wrong.size else kv[new]


class Executor(stubs.Executor):
    def __init__(self, ranks):
        self.ranks, self.is_sleeping = ranks, False
        if len(ranks) == 1:
            self.driver_worker = ranks[0]

    def collective_rpc(self, method, timeout=None, args=()):
        results = []
        for rank in self.ranks:
            stubs.process.connector = rank.connector
            function = getattr(type(rank), method) if isinstance(method, str) else method
            results.append(sent(function(rank, *sent(args))))
        return results

    def shutdown(self):
        for rank in self.ranks:
            rank.connector.shutdown()


class Engine(stubs.Scheduler):
    def __init__(
        self,
        name,
        settings,
        *,
        specs=None,
        blocks=512,
        budget=2048,
        tensor=1,
        stages=1,
        caching=False,
        changes=None,
        weights="first",
        runs_ahead=False,
        beside=None,
    ):
        """`runs_ahead`: as on a GPU, a request ends only after its next step is scheduled.

        `beside` wraps the scheduler's connector, as a `MultiConnector` does.
        """
        self.specs = specs = specs or [full()]
        changes = {"parallel_config.pipeline_parallel_size": stages} | (changes or {})
        is_aligned = any(getattr(spec, "mamba_cache_mode", "") == "align" for spec in specs)
        changes["cache_config.enable_prefix_caching"] = caching or is_aligned
        config = engine_config(name, settings, changes)
        replicas = tensor if specs == [MLA] else 1
        self.ranks = []
        for stage, rank in itertools.product(range(stages), range(tensor)):
            vars(stubs.pipeline).update(rank_in_group=stage, world_size=stages)
            vars(stubs.tensor_group).update(rank_in_group=rank, world_size=tensor)
            names = [
                [f"layer.{group}.{at}" for at in range(LAYERS) if at % stages == stage]
                for group in range(len(specs))
            ]
            shard = rank // replicas, tensor // replicas
            self.ranks.append(Rank(config, specs, blocks, shard, replicas, names))
            self.ranks[-1].model.load(weights)
        self.executor = Executor(self.ranks)
        self.pool = Pool(blocks, self._poison)
        self.manager = self.kv_cache_manager = Manager(specs, self.pool)
        role, layout = stubs.Role.SCHEDULER, self.ranks[0].pool_config
        self.connector = stubs.package.KvtierConnector(config, role, layout)
        self.connector.bind_kv_cache_manager(self.manager)
        self.connector = beside(self, self.connector) if beside else self.connector
        self.recompute_kv_load_failures, self.defer_block_free = False, False
        self.need_mamba_block_aligned_split, self._runs_ahead = False, runs_ahead
        self.deferred_frees, self.failed_recving_kv_req_ids = deque(), set()
        self.executor.init_kv_output_aggregator(self.connector)
        self.get_kv_connector()
        self.waiting, self.running, self.loading = [], [], {}
        self.failed_blocks = self.failed_requests = 0
        self._budget, self._caching = budget, caching
        self._encoded = set()

    @property
    def requests(self):
        live = (*self.waiting, *self.running, *(request for request, _ in self.loading.values()))
        return {request.request_id: request for request in live}

    def update(self, weights):
        self.executor.collective_rpc(lambda rank: rank.model.load(weights))

    def reset_prefix_cache(self, reset_running_requests=False, reset_connector=False):
        while reset_running_requests and self.running:
            self.preempt(self.running[-1])
        is_reset = self.manager.reset()
        assert is_reset or not reset_running_requests
        return is_reset and (not reset_connector or self.connector.reset_cache())

    def sleep(self):
        """As in the caller's process, where no step comes between these."""
        for request in (*self.waiting, *self.running):
            self.finish(request, "abort")
        assert self.reset_prefix_cache(True, True)
        self.reset_encoder_cache()
        self.executor.collective_rpc("sleep")
        self.executor.is_sleeping = True

    def wake_up(self):
        self.executor.collective_rpc("wake_up")
        self.executor.is_sleeping = False

    def reset_encoder_cache(self):
        self._encoded.clear()
        self.executor.collective_rpc("reset_encoder_cache")

    def _poison(self, block):
        for rank in self.ranks:
            rank.memory[:, block] = POISON

    def add(self, *arguments, **fields):
        request = Request(*arguments, **fields)
        self.waiting.append(request)
        self.connector.on_new_request(request)
        return request

    def run(self, *arguments, **fields):
        request = self.add(*arguments, **fields)
        self.drain()
        return request

    def await_lookups(self):
        ask = self.connector.get_num_new_matched_tokens
        wait_until(lambda: all(ask(request, 0)[0] is not None for request in self.waiting))

    def await_saves(self):
        budget, self._budget = self._budget, 0
        self.step_until(lambda: not self.connector.has_pending_push_work())
        self._budget = budget

    def drain(self):
        self.step_until(
            lambda: (
                not (self.waiting or self.running or self.loading)
                and not self.connector.has_pending_push_work()
            )
        )
        assert len(self.pool.free) == len(self.pool.blocks) - 1, "blocks have leaked"

    def step_until(self, condition):
        give_up_at = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < give_up_at, "the engine is stuck"
            if not self.step():
                time.sleep(0.001)

    def step(self):
        scheduled = self._schedule()
        counts = {request.request_id: count for request, count in scheduled.items()}
        total = sum(counts.values())
        output = SimpleNamespace(
            num_scheduled_tokens=counts,
            total_num_scheduled_tokens=total,
            scheduled_encoder_inputs={it.request_id: self._encode(it) for it in scheduled},
            free_encoder_mm_hashes=[],
            scheduled_spec_decode_tokens={},
            kv_connector_block_state=SimpleNamespace(boundary_state_offloads={}),
        )
        metadata = self.connector.build_connector_meta(output)
        passes = [
            (request, self._tables(request), request.num_computed_tokens, count)
            for request, count in scheduled.items()
        ]
        for request in [it for it in scheduled if it.num_output_tokens == it.max_tokens]:
            request.num_in_flight_tokens = scheduled.pop(request)
            request.num_computed_tokens += request.num_in_flight_tokens
            self.finish(request, "stop")
        for rank in self.ranks:
            rank.connector.bind_connector_metadata(sent(metadata))
            try:
                self._forward(rank, passes)
            finally:
                rank.connector.start_load_kv(None)
                rank.connector.wait_for_save()
        for request, count in scheduled.items():
            self._advance(request, count)
        self._collect()
        return total

    def _encode(self, request):
        names = [feature.identifier for feature in request.mm_features]
        new = [at for at, name in enumerate(names) if name not in self._encoded]
        self._encoded.update(names)
        return new

    def _forward(self, rank, passes):
        weights = " ".join(dict.fromkeys(one.model.state() for one in self.ranks))
        for request, tables, start, count in passes:
            rank.forward(request, tables, start, start + count, weights)
            Clock.now += count * TOKEN_SECONDS

    def _tables(self, request):
        return self.manager.get_block_ids(request.request_id)

    def _schedule(self):
        scheduled = {}

        def room(request, computed):
            count = min(request.num_tokens - computed, self._budget - sum(scheduled.values()))
            if not self.need_mamba_block_aligned_split:
                return count
            return self._mamba_block_aligned_split(
                request, count, computed - request.num_computed_tokens
            )

        for request in list(self.running):
            computed = request.num_computed_tokens
            if count := room(request, computed):
                if not self.manager.allocate(request.request_id, computed, computed + count):
                    if not self.connector.has_pending_block_frees():
                        self.preempt(self.running[-1])
                    return scheduled
                scheduled[request] = count
        for request in sorted(self.waiting, key=lambda it: not it.num_computed_tokens):
            if request.is_loading:
                continue
            cached, external, computed = [], 0, request.num_computed_tokens
            if not computed:
                cached = self.manager.cached(request) if self._caching else []
                computed = len(cached) * BLOCK
                external, is_async = self.connector.get_num_new_matched_tokens(request, computed)
                if external is None:
                    continue
                assert is_async == bool(external)
                computed += external
                assert computed < request.num_tokens
            count = 0 if external else room(request, computed)
            # A load can't be preempted, so vLLM lets it in only if all loads have room to go on.
            if external and self.loading and len(self.pool.free) < 2 * request.num_tokens / BLOCK:
                break
            if not (external or count) or not self.manager.allocate(
                request.request_id, computed, computed + count, cached
            ):
                break
            blocks = SimpleNamespace(get_block_ids=functools.partial(self._tables, request))
            self.connector.update_state_after_alloc(request, blocks, external)
            request.num_computed_tokens = computed
            if external:
                request.promised += external
                request.is_loading = True
                self.loading[request.request_id] = [request, len(self.ranks)]
            else:
                self.waiting.remove(request)
                self.running.append(request)
                scheduled[request] = count
        return scheduled

    def preempt(self, request):
        self.running.remove(request)
        self.manager.free(request)
        request.num_computed_tokens = 0
        request.num_preemptions += 1
        self.waiting.insert(0, request)

    def _advance(self, request, count):
        request.num_computed_tokens += count
        request.computed += count
        if self._caching:
            self.manager.cache(request)
        if request.num_computed_tokens == request.num_tokens:
            request.all_token_ids.append(request.states[-1] % 50_000)
            request.extend_states()
            request.num_output_tokens += 1
            if request.num_output_tokens == request.max_tokens and not self._runs_ahead:
                self.finish(request, "length")

    def finish(self, request, stop):
        (self.running if request in self.running else self.waiting).remove(request)
        request.stop = stop
        processed = request.num_computed_tokens - request.num_in_flight_tokens
        self.manager.slide(request.request_id, processed)
        tables = self._tables(request) if request.request_id in self.manager.tables else ()
        is_delayed, request.answer = self.connector.request_finished_all_groups(request, tables)
        assert not is_delayed
        if not request.is_loading:
            self.manager.free(request)

    def _collect(self):
        reports = []
        for rank in self.ranks:
            results = rank.connector.get_transfer_results(set())
            failed_blocks = rank.connector.get_block_ids_with_load_errors()
            assert self.recompute_kv_load_failures or not (results.failed_recving or failed_blocks)
            self.failed_recving_kv_req_ids |= results.failed_recving
            self._cut(failed_blocks)
            reports.append(sent(rank.connector.build_connector_worker_meta()))
            for request_id in results.finished_recving:
                self.loading[request_id][1] -= 1
                if not self.loading[request_id][1]:
                    self._end_load(self.loading.pop(request_id)[0])
        reports = list(filter(None, reports))
        merged = functools.reduce(lambda a, b: a.aggregate(b), reports) if reports else None
        self.connector.update_connector_output(SimpleNamespace(kv_connector_worker_meta=merged))

    def _cut(self, failed):
        assert not failed or len(self.specs) == 1
        self.failed_blocks += len(failed)
        for request, _ in self.loading.values() if failed else ():
            for at, block in enumerate(self._tables(request)[0]):
                if block in failed:
                    request.num_computed_tokens = min(request.num_computed_tokens, at * BLOCK)

    def _end_load(self, request):
        request.is_loading = False
        if request.request_id in self.failed_recving_kv_req_ids:
            self.failed_recving_kv_req_ids.remove(request.request_id)
            self.failed_requests += 1
            request.num_computed_tokens = 0
        if request.stop or not request.num_computed_tokens:
            self.manager.free(request)

    def close(self):
        self.executor.shutdown()
        self.connector.shutdown()
