"""turns.py JOBS: runs an offline `LLM` for each job in that JSON file, and prints its replies.

It runs in vLLM's environment. Each engine gets a process of its own, forked after the imports.
"""

import json
import multiprocessing
import sys
from pathlib import Path

import stand_ins
import torch
import vllm.model_executor.models.qwen3_next
import vllm.v1.worker.cpu_worker  # noqa: F401
from vllm import LLM, SamplingParams
from vllm.model_executor.models import registry

from kvtier.engines.vllm.worker import transfers, worker

zeroed = None
"""What a load's snapshot is robbed of: its "state", or attention's last "block"."""


def end_load(self, load, parts, end=transfers.Transfers._end_load):
    (shard, _), (_, blocks) = self._shards[-1], load.transfer.snapshot
    for group, pools in shard.pools.items():
        if zeroed == ("state" if group in self._geometry.state.groups else "block"):
            with torch.inference_mode():
                torch._foreach_zero_([pool[blocks[group]] for pool in pools])
    end(self, load, parts)


def run(name, address, options, stand_in, requests):
    if stand_in:
        stand_ins.install(stand_in)
    # It would inspect the model's class in a new interpreter, which has no stand-ins.
    registry._run_in_subprocess = lambda function: function()
    # So tiny a model prefills faster than it loads, and the cost model would turn every hit down.
    worker.ConnectorWorker._report = lambda *_: None
    transfers.Transfers._end_load = end_load
    settings = {"address": address, "lookup_timeout": 60, "timeout": 60}
    transfer = {"kv_connector": "KvtierConnector", "kv_role": "kv_both"}
    defaults = {
        "skip_tokenizer_init": True,
        "dtype": "float32",
        "enforce_eager": True,
        "max_model_len": 2048,
        "block_size": 32,
        "num_gpu_blocks_override": 400,
        "max_num_batched_tokens": 512,
        "distributed_executor_backend": "uni",
        "kv_transfer_config": transfer | {"kv_connector_extra_config": settings},
    }
    engine = LLM(**defaults | options)
    replies = {label: complete(engine, **request) for label, request in requests.items()}
    print("replies", name, json.dumps(replies), flush=True)
    engine.llm_engine.engine_core.shutdown()


def complete(engine, prompt, count, session=None, salt=None, zero=None, allowed=None, resets=True):
    global zeroed
    zeroed = zero
    assert not resets or engine.reset_prefix_cache()
    sampling = SamplingParams(
        max_tokens=count,
        temperature=0,
        ignore_eos=True,
        logprobs=0,
        detokenize=False,
        allowed_token_ids=allowed,
        extra_args={"kv_transfer_params": {"session_id": session}},
    )
    request = {"prompt_token_ids": prompt, "cache_salt": salt}
    (answer,) = engine.generate(request, sampling, use_tqdm=False)
    (reply,) = answer.outputs
    logprobs = [
        one[token].logprob for token, one in zip(reply.token_ids, reply.logprobs, strict=True)
    ]
    return list(reply.token_ids), logprobs, answer.num_cached_tokens


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        process = multiprocessing.get_context("fork").Process(target=run, kwargs=job)
        process.start()
        process.join()
