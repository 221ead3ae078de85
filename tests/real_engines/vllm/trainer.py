"""An offline `LLM`, driven as an RL trainer does. It runs in vLLM's environment.

Each step is a method of `Trainer` with its arguments, and the options go to `LLM`. It prints what
each step gave, and then exits without a shutdown.
"""

import functools
import inspect
import json
import os
import shutil
import subprocess
import time

import torch
from PIL import Image
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest


def scale(model, factor):
    """By a power of two, so that it can be undone exactly."""
    for name, weight in model.named_parameters():
        if name.endswith("input_layernorm.weight"):
            weight.data.mul_(factor)


def report_no_timings(_):
    """With timings, the cost model turns a hit down if a loaded machine has held up its loads."""
    from kvtier.engines.vllm.worker.worker import ConnectorWorker

    ConnectorWorker._report = lambda *_: None


def scale_in_worker(worker, factor):
    scale(worker.get_model(), factor)


def scale_draft(worker, factor):
    worker.get_draft_model().model.layers[0].post_attention_layernorm.weight.data.mul_(factor)


def replace_packed(worker, factor):
    """Changes only a weight that lives in a CPU kernel, and in no parameter."""
    from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

    layer = worker.get_model().model.layers[0].self_attn.qkv_proj
    assert not layer.weight.numel()
    weight = layer.cpu_linear(torch.eye(layer.input_size), layer.weight, None).t() * factor
    layer.weight = torch.nn.Parameter(weight.contiguous(), requires_grad=False)
    dispatch_cpu_unquantized_gemm(layer, remove_weight=True)


def replace_int8(worker, step):
    """Gives oneDNN the checkpoint's weight, with `step` added to one of its numbers."""
    from safetensors.torch import load_file

    layer = worker.get_model().model.layers[0].self_attn.o_proj
    assert layer.weight is None or not layer.weight.numel()
    tensors = load_file(f"{worker.model_config.model}/model.safetensors")
    weight = tensors["model.layers.0.self_attn.o_proj.weight"].clone()
    weight[0, 0] += step
    kernel = layer.scheme.kernel
    kernel.dnnl_handler = inspect.getmodule(kernel).ops.create_onednn_scaled_mm(
        weight.t(), layer.weight_scale, layer.params_dtype, True, False, 32
    )


class Trainer:
    def __init__(self, address, folder, options):
        settings = {"address": address, "lookup_timeout": 30, "timeout": 60}
        transfer = {"kv_connector": "KvtierConnector", "kv_role": "kv_both"}
        defaults = {
            "skip_tokenizer_init": True,
            "dtype": "float32",
            "enforce_eager": True,
            "max_model_len": 1024,
            "block_size": 32,
            "num_gpu_blocks_override": 200,
            "max_num_seqs": 8,
            "kv_transfer_config": transfer | {"kv_connector_extra_config": settings},
        }
        self.llm = LLM(folder, **defaults | options)
        self.llm.apply_model(functools.partial(report_no_timings))
        self.engine = self.llm.llm_engine
        # The same on all ranks of an engine.
        self._name = os.environ.get("MASTER_PORT", time.time())
        self._salts = 0

    def _request(self, seed, count=4, session=None, salt=None):
        generator = torch.Generator().manual_seed(seed)
        prompt = {"prompt_token_ids": torch.randint(512, [300], generator=generator).tolist()}
        extra = session and {"kv_transfer_params": {"session_id": session}}
        sampling = SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, extra_args=extra
        )
        return prompt | ({"cache_salt": salt} if salt else {}), sampling

    def generate(self, seed, session=None, adapter=None, salt=None):
        lora = adapter and LoRARequest(**adapter)
        request = self._request(seed, session=session, salt=salt)
        (output,) = self.llm.generate(*request, lora_request=lora, use_tqdm=False)
        (reply,) = output.outputs
        return output.num_cached_tokens, list(reply.token_ids), reply.cumulative_logprob

    def ask(self, seed, adapter=None):
        """The hit, and whether the reply is that of a prefill with nothing cached."""
        cached, tokens, logprob = self.generate(seed, adapter=adapter)
        self._salts += 1
        salt = f"{self._name} {self._salts}"
        none, right_tokens, right_logprob = self.generate(seed, adapter=adapter, salt=salt)
        assert not none
        return cached if tokens == right_tokens and abs(logprob - right_logprob) < 1e-3 else "wrong"

    def complete(self, tokens, count, session=None, colours=()):
        """The hit, and the reply's tokens and log-probabilities. Each colour is an image."""
        prompt = {"prompt_token_ids": tokens}
        if colours:
            prompt["multi_modal_data"] = {
                "image": [Image.new("RGB", (64, 64), it) for it in colours]
            }
        (output,) = self.llm.generate(prompt, self._request(0, count, session)[1], use_tqdm=False)
        (reply,) = output.outputs
        self._history = tokens + list(reply.token_ids)
        pairs = zip(reply.token_ids, reply.logprobs, strict=True)
        return output.num_cached_tokens, list(reply.token_ids), [of[it].logprob for it, of in pairs]

    def go_on(self, tokens, count, session=None, colours=()):
        return self.complete(self._history + tokens, count, session, colours)

    def reply(self, tokens, count, session=None):
        """The hit and the tokens, from a worker that gives no log-probabilities."""
        sampling = self._request(0, count, session)[1]
        sampling.logprobs = None
        (output,) = self.llm.generate({"prompt_token_ids": tokens}, sampling, use_tqdm=False)
        return output.num_cached_tokens, list(output.outputs[0].token_ids)

    def hit(self, tokens):
        return self.reply(tokens, 1)[0]

    def batch(self, seeds):
        """The hit and the tokens of each."""
        prompts, samplings = zip(*(self._request(seed) for seed in seeds), strict=True)
        outputs = self.llm.generate(list(prompts), list(samplings), use_tqdm=False)
        return [[one.num_cached_tokens, list(one.outputs[0].token_ids)] for one in outputs]

    def on_rank(self, rank, method, *arguments):
        if int(os.environ["RANK"]) == rank:
            getattr(self, method)(*arguments)

    def fail_loads(self, fails):
        from kvtier.engines.vllm.worker.transfers import Transfers

        self._end_load = end = getattr(self, "_end_load", Transfers._end_load)
        Transfers._end_load = (lambda *ours: end(*ours[:2], None)) if fails else end

    def begin(self, seed, count, outputs):
        self.engine.add_request(f"running-{seed}", *self._request(seed, count))
        while outputs:
            outputs -= len(self.engine.step())

    def begin_load(self, seed):
        """Steps until the request has blocks for a load, and no further."""
        self.begin(seed, 4, 0)
        scheduler = self.engine.engine_core.engine_core.scheduler
        while not any(request.num_computed_tokens for request in scheduler.requests.values()):
            self.engine.step()
        assert not scheduler.running

    def finish(self):
        outputs = []
        while self.engine.has_unfinished_requests():
            outputs += self.engine.step()
        return [output.outputs[0].finish_reason for output in outputs if output.finished]

    def abort(self, seed):
        self.engine.abort_request([f"running-{seed}"])

    def begin_session(self, seed, session):
        self.engine.add_request(f"running-{seed}", *self._request(seed, 500, session))
        while not self.engine.step():
            pass

    def apply_model(self, factor):
        self.llm.apply_model(functools.partial(scale, factor=factor))

    def call(self, function, factor):
        self.llm.collective_rpc(globals()[function], args=(factor,))

    def write(self, factor):
        """As a trainer in the same process does, with no call to the engine."""
        scale_in_worker(self.engine.model_executor.driver_worker, factor)

    def reload(self, folder):
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})

    def reset(self, *arguments):
        return self.llm.reset_prefix_cache(*arguments)

    def sleep(self):
        self.llm.sleep()
        self.llm.wake_up()
        # In one process, vLLM does not tell its front end of the requests that a sleep aborts.
        self.engine.abort_request([f"running-{seed}" for seed in range(10)])

    def add_lora(self, adapter):
        return self.engine.add_lora(LoRARequest(**adapter))

    def copy(self, source, target):
        shutil.copytree(source, target, dirs_exist_ok=True)

    def run(self, *command):
        subprocess.run(command, check=True)


def main(address, folder, steps, options):
    trainer = Trainer(address, folder, options)
    for method, *arguments in steps:
        print("\nstep", json.dumps(getattr(trainer, method)(*arguments)), flush=True)
    return trainer
