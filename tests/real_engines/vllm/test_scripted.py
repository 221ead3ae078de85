"""Indexers, compressed KV and context parallelism, which vLLM can't compute on this CPU.

All but the pass is real vLLM. The scripted pass fails on any wrong byte that it would attend to.
"""

import pytest
import transformers

from tests.real_engines.vllm.server import VERSION
from tests.real_engines.vllm.test_models import LATENT, VOCABULARY, prompt_of

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.skipif(VERSION < (0, 35), reason="the scripted worker needs the V2 model runner"),
]

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "moe_intermediate_size": 128,
    "n_routed_experts": 16,
    "max_position_embeddings": 4096,
}
INDEXED = SIZES | {"intermediate_size": 256, "num_key_value_heads": 16}
V32 = transformers.DeepseekV32Config(**INDEXED, architectures=["DeepseekV32ForCausalLM"])
GLM5 = transformers.GlmMoeDsaConfig(**INDEXED, architectures=["GlmMoeDsaForCausalLM"])
V4 = transformers.DeepseekV4Config(
    **SIZES,
    architectures=["DeepseekV4ForCausalLM"],
)
REPLAYING = "scripted_worker.ReplayingWorker"
TWO = {"launched": 2, "tensor_parallel_size": 2}
DECODE, PREFILL = ({f"{kind}_context_parallel_size": 2} for kind in ("decode", "prefill"))
CASES = {
    "deepseek-v3.2": (V32, {}),
    "glm-5": (GLM5, {}),
    "deepseek-v4": (V4, {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 600}),
    "replayed-windows": (V4, {"kv_cache_dtype": "fp8", "worker_cls": REPLAYING}),
    "decode-context": (LATENT, TWO | DECODE),
    "prefill-context": (LATENT, {"in_process": False} | PREFILL),
    "both-contexts": (V32, {"launched": 2} | PREFILL | DECODE),
}


@pytest.mark.parametrize("case", CASES)
def test_turns_and_a_fork_after_a_restart(engines, make_daemon, tmp_path, case):
    daemon = make_daemon(host_memory="256MiB", disk_size="256MiB").start()
    config, options = CASES[case]
    config.save_pretrained(folder := tmp_path / "model")
    options = {
        "worker_cls": "scripted_worker.ScriptedWorker",
        "dtype": "bfloat16",
        "num_gpu_blocks_override": 2000,
    } | options
    first = prompt_of(1, 700)
    ((_, reply),) = engines.run(daemon, folder, [("reply", first, 80, "chat")], **options)
    daemon.restart()
    turns = [("reply", first[:600] + prompt_of(3, 5), 4), ("reset",)]
    turns += [("reply", first + reply + prompt_of(2, 5), 4, "chat")]
    (fork, _), _, (second, _) = engines.run(daemon, folder, turns, **options)
    assert (fork, second) == (512, 768)
