"""overlapped.py ADDRESS MODEL_FOLDER KIND...: random traffic through vLLM's async scheduler.

On a GPU, vLLM schedules a step while the last one runs, which it never does on a CPU. So this
drives the real scheduler and block manager that way, with a scripted model on two ranks. A token's
KV is a function of its prefix, rejected drafts leave garbage, and each pass checks what it reads.
It runs in vLLM's environment, and prints a line of counts for each case.
"""

import dataclasses
import itertools
import json
import pickle
import random
import sys
import time
import zlib
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import torch
from recurrent.runner import RecurrentGroup
from releases import Layer, cache_group, runner_output
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kinds
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

import kvtier
from kvtier.engines.vllm import KvtierConnector
from kvtier.engines.vllm.worker import placement, worker

BLOCK, RANKS, GARBAGE = 16, 2, -1
FULL = Layer("FullAttention", BLOCK, BLOCK)
SLIDING = Layer("SlidingWindow", BLOCK, BLOCK, 100)
LOCAL = Layer("ChunkedLocalAttention", BLOCK, BLOCK, 256)
STATE = Layer("Mamba", BLOCK, BLOCK)
# As in Mamba-2, whose kernel also leaves a state from within a prefill.
CHECKPOINTED = dataclasses.replace(
    STATE, num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=1
)
MODELS = {
    "full": [FULL],
    "sliding": [SLIDING],
    "hybrid": [FULL, SLIDING, LOCAL],
    "state": [STATE],
    "state+full": [STATE, FULL, STATE],
    "state+sliding": [FULL, SLIDING, STATE],
    "checkpoints": [CHECKPOINTED, FULL],
}
# Little more than the longest request needs.
POOLS = {"full": 105, "sliding": 40, "hybrid": 150, "state": 16, "state+sliding": 150}
# The first of these has room to hold back snapshots.
POOLS |= {"state+full": 220, "checkpoints": 120}


def first_needed(spec, computed):
    if spec is LOCAL:
        return computed // 256 * 256
    return max(computed - 99, 0) if spec is SLIDING else 0


def unroll(prompt, count):
    """The prompt and its greedy reply, and the state after each token."""
    tokens, states = list(prompt), [0]
    for at in range(len(prompt) + count):
        if at == len(tokens):
            tokens.append(states[-1] % 500)
        states.append(zlib.crc32(b"%d" % tokens[at], states[-1]))
    return tokens, np.array(states[1:], np.int64)


class Rank:
    def __init__(self, config, pool, specs, number):
        self.number = number
        self.memory = np.full((pool.num_blocks, BLOCK), GARBAGE, np.int64)
        tensor = torch.from_numpy(self.memory.view(np.float32)).unflatten(1, (1, BLOCK, 2))
        placement.get_tp_group = lambda: SimpleNamespace(rank_in_group=number, world_size=RANKS)
        placement.get_pp_group = lambda: SimpleNamespace(rank_in_group=0, world_size=1)
        self.recurrent = {
            at: RecurrentGroup(spec, self.memory, config.cache_config.hash_block_size)
            for at, spec in enumerate(specs)
            if spec.kind == "Mamba"
        }
        self.connector = KvtierConnector(config, KVConnectorRole.WORKER, pool)
        self.connector.register_kv_caches({g.layer_names[0]: tensor for g in pool.kv_cache_groups})

    def get_model(self):
        return torch.nn.Module()

    def begin(self, plan):
        metadata = pickle.loads(pickle.dumps(plan.kv_connector_metadata))
        self.connector.handle_preemptions(metadata)
        self.memory[plan.new_block_ids_to_zero or []] = GARBAGE
        for source, target in plan.kv_cache_block_copies or ():
            self.memory[target] = self.memory[source]
        self.connector.bind_connector_metadata(metadata)

    def recur(self, name, is_fresh, tables, states, *span):
        for group, layer in self.recurrent.items():
            values = states + (group * RANKS + self.number << 32)
            layer.run(name, is_fresh, tables[group], values, *span)

    def attend(self, specs, tables, states, start, end, written):
        for group, (spec, table) in enumerate(zip(specs, tables, strict=True)):
            if group in self.recurrent:
                continue
            at = np.arange(first_needed(spec, start), written)
            blocks, slots = np.array(table)[at // BLOCK], at % BLOCK
            kv = np.where(at < end, states[at] + (group * RANKS + self.number << 32), GARBAGE)
            old = at < start
            wrong = at[old][self.memory[blocks[old], slots[old]] != kv[old]]
            assert not wrong.size, f"wrong KV in group {group} at {wrong}"
            self.memory[blocks[~old], slots[~old]] = kv[~old]

    def conclude(self):
        self.connector.wait_for_save()
        results = self.connector.get_transfer_results(set())
        return KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=self.connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=self.connector.build_connector_worker_meta(),
        )


class Engine:
    def __init__(self, config, specs, chance):
        groups = [cache_group(config, f"layer.{at}", spec) for at, spec in enumerate(specs)]
        pool = kinds.KVCacheConfig(config.cache_config.num_gpu_blocks, [], groups)
        self.hash_tokens = config.cache_config.hash_block_size
        if any(spec.kind == "Mamba" for spec in specs) and self.hash_tokens >= BLOCK:
            # vLLM's default. Without it, its own cache keeps the state at the end of every block.
            pool.prefix_cache_retention_interval = 0
        self.specs, self.chance = specs, chance
        self.queue, self.truths, self.computed, self.counts = deque(), {}, {}, Counter()
        self.loaded = {}
        self.ranks = [Rank(config, pool, specs, number) for number in range(RANKS)]
        sizes = max(spec.block_size for spec in specs), self.hash_tokens
        self.scheduler = AsyncScheduler(config, pool, StructuredOutputManager(config), *sizes)
        executor = SimpleNamespace(collective_rpc=self._call, is_sleeping=False, shutdown=None)
        self.scheduler.connector.bind_executor(executor, has_others=False)
        self.scheduler.get_kv_connector()
        self.aggregator = KVOutputAggregator(RANKS)

    def _call(self, method, timeout=None, arguments=()):
        """As an executor's calls do, it comes after the steps that were sent before it."""
        for entry in self.queue:
            entry[2] = entry[2] or self._execute(*entry[:2])
        if method == "synchronize_device":
            return None
        name, *more = arguments
        return [rank.connector.run_in_worker(name, rank, *more) for rank in self.ranks]

    def add(self, name, prompt, count, session):
        extra = {"kv_transfer_params": {"session_id": session}}
        self.truths[name] = _, tokens, _ = len(prompt), *unroll(prompt, count + 20)
        # vLLM can't foresee a stop token, so the next step is in flight when it comes.
        stops = [tokens[len(prompt) + count - 1]] if self.chance.random() < 0.6 else []
        sampling = SamplingParams(
            max_tokens=count + 5 * len(stops), stop_token_ids=stops, extra_args=extra
        )
        hasher = get_request_block_hasher(self.hash_tokens, sha256)
        request = Request(name, list(prompt), sampling, None, block_hasher=hasher)
        self.scheduler.add_request(request)
        return request

    def step(self):
        """A step runs as late as it can: after the next one has been scheduled."""
        scheduler = self.scheduler
        if scheduler.has_requests():
            plan = scheduler.schedule()
            fresh = {new.req_id for new in plan.scheduled_new_reqs}
            fresh |= getattr(plan.scheduled_cached_reqs, "resumed_req_ids", set())
            views = {
                name: (
                    scheduler.kv_cache_manager.get_block_ids(name),
                    scheduler.requests[name].num_computed_tokens - count if name in fresh else None,
                    scheduler.requests[name].is_prefill_chunk,
                )
                for name, count in plan.num_scheduled_tokens.items()
            }
            self.queue.append([plan, views, None])
            if len(self.queue) < 2:
                return
        if self.queue:
            plan, views, output = self.queue.popleft()
            scheduler.update_from_output(plan, output or self._execute(plan, views))

    def _execute(self, plan, views):
        metadata = plan.kv_connector_metadata
        self.counts["loads"] += len(metadata.loads)
        self.counts["preemptions"] += len(plan.preempted_req_ids)
        self.counts["state_copies"] += len(metadata.copies)
        self.loaded |= {load.request: load.transfer.end for load in metadata.loads}
        for rank in self.ranks:
            rank.begin(plan)
        sampled = []
        for name, count in plan.num_scheduled_tokens.items():
            (tables, start, is_chunk), (_, tokens, states) = views[name], self.truths[name]
            is_fresh, start = start is not None, self.computed[name] if start is None else start
            drafts = len(plan.scheduled_spec_decode_tokens.get(name, ()))
            accepted = self.chance.randint(0, drafts)
            end = self.computed[name] = start + count - drafts + accepted
            for rank in self.ranks:
                rank.attend(self.specs, tables, states, start, end, start + count)
                rank.recur(name, is_fresh, tables, states, start, count, drafts, accepted)
            sampled.append([] if is_chunk else tokens[end - accepted : end + 1])
        time.sleep(0.0005)
        names = list(plan.num_scheduled_tokens)
        output = self.aggregator.aggregate(
            [runner_output(names, sampled, rank.conclude()) for rank in self.ranks]
        )
        news = output.kv_connector_output
        self.counts["failed_loads"] += bool(news.failed_recving or news.invalid_block_ids)
        return output


def take_turns(engine, session, chance):
    """One calm conversation. Gives how many tokens of each turn the next one computes again."""
    history, lost = [], []
    for turn in range(9):
        prompt = history + chance.choices(range(500), k=chance.randint(20, 40))
        request = engine.add(f"turn-{turn}", prompt, chance.randint(1, 30), session)
        while engine.scheduler.has_requests() or engine.queue:
            engine.step()
        assert engine.scheduler.reset_prefix_cache()
        lost.append(len(history) - engine.loaded.get(request.request_id, 0))
        history = list(request.all_token_ids)
    return lost[1:]


def converse(engine, cache, chance):
    """Eight conversations of four turns, among aborts, edits, drops and resets."""
    scheduler, numbers = engine.scheduler, itertools.count()
    system = chance.choices(range(500), k=270)

    def ask(session, history):
        prompt = history + chance.choices(range(500), k=chance.randint(1, 100))
        named = session if chance.random() < 0.8 else None
        return engine.add(f"request-{next(numbers)}", prompt, chance.randint(1, 200), named)

    sessions = [f"{cache.spec.name}-{number}" for number in range(8)]
    live = {session: ask(session, system) for session in sessions}
    turns_left, give_up_at = dict.fromkeys(sessions, 3), time.monotonic() + 300
    while live or scheduler.has_requests() or engine.queue:
        assert time.monotonic() < give_up_at, "the engine is stuck"
        engine.step()
        if chance.random() < (0.03 if scheduler.kv_holding_waiting else 0.001):
            assert scheduler.reset_prefix_cache(reset_running_requests=True)
            engine.counts["resets"] += 1
        for session, request in list(live.items()):
            is_loading = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            if chance.random() < (0.02 if is_loading else 0.0005):
                aborted = scheduler.finish_requests(
                    request.request_id, RequestStatus.FINISHED_ABORTED
                )
                engine.counts["aborts"] += len(aborted)
            elif request.status == RequestStatus.WAITING and chance.random() < 0.005:
                cache.drop(session)
            if request.is_finished():
                history = list(request.all_token_ids)
                assert history == engine.truths[request.request_id][1][: len(history)]
                del live[session]
                if turns_left[session]:
                    turns_left[session] -= 1
                    live[session] = ask(session, history[: chance.choice([None, None, -1, -40])])
    pool = scheduler.kv_cache_manager.block_pool
    assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1


def fitted(spec, config):
    """As vLLM would make it for this engine."""
    if spec.kind != "Mamba":
        return spec
    spec = dataclasses.replace(spec, num_speculative_blocks=config.num_speculative_tokens)
    if config.cache_config.enable_prefix_caching:
        return spec
    return dataclasses.replace(spec, block_size=2048, num_prefill_checkpoint_blocks=0)


def main(address, folder, *wanted):
    init_none_hash(sha256)
    # The scripted passes are so fast that the cost model would turn every hit down.
    worker.ConnectorWorker._report = lambda *_: None
    backend = SimpleNamespace(get_name=lambda: "scripted")
    layers = defaultdict(lambda: SimpleNamespace(get_attn_backend=lambda: backend))
    for kind, drafts, caching in itertools.product(wanted, (0, 3), (False, True)):
        name = f"{kind}-{drafts}-{caching}"
        speculation = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 2}
        config = EngineArgs(
            model=folder,
            served_model_name=name,
            skip_tokenizer_init=True,
            load_format="dummy",
            dtype="float32",
            max_model_len=2048,
            block_size=BLOCK,
            max_num_batched_tokens=200,
            max_num_seqs=8,
            enable_prefix_caching=caching,
            speculative_config=speculation if drafts else None,
            kv_transfer_config=KVTransferConfig(
                kv_connector="KvtierConnector",
                kv_connector_module_path="kvtier.engines.vllm",
                kv_role="kv_both",
                kv_connector_extra_config={"address": address, "lookup_timeout": 30, "timeout": 60},
            ),
        ).create_engine_config()
        config.scheduler_config.async_scheduling = True
        config.cache_config.num_gpu_blocks = POOLS[kind]
        config.cache_config.kv_cache_size_tokens = POOLS[kind] * BLOCK
        config.compilation_config.static_forward_context = layers
        chance = random.Random(name)
        specs = [fitted(spec, config) for spec in MODELS[kind]]
        is_fine = caching and kind == "checkpoints"
        config.cache_config.hash_block_size = 4 if is_fine else max(it.block_size for it in specs)
        engine = Engine(config, specs, chance)
        if engine.ranks[0].recurrent:
            print("lost", drafts, json.dumps(take_turns(engine, name, chance)))
            engine.counts.clear()
        with kvtier.Client(address) as client:
            converse(engine, client.cache(kvtier.ModelSpec(name, 1, 1, 1, "uint8")), chance)
        for connector in (engine.scheduler.connector, *(rank.connector for rank in engine.ranks)):
            connector.shutdown()
        print("counts", name, json.dumps(engine.counts), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
