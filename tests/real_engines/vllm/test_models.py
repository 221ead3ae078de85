"""Tiny random models in real vLLM, for layer groups, ranks and adapters.

A turn that loads must have the tokens and log-probabilities of one that computes everything.
"""

import re

import peft
import pytest
import torch
import transformers

from tests.real_engines.vllm.server import BLOCK, Server
from tests.support.kv import tokens_for

pytestmark = pytest.mark.timeout(900)

VOCABULARY = 512
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    # Large weights, so that the output depends on every token's KV.
    "initializer_range": 0.1,
}
WINDOWED = transformers.Gemma3TextConfig(
    **SIZES,
    head_dim=32,
    sliding_window=160,
    layer_types=["sliding_attention", "full_attention"] * 2,
)
# vLLM's CPU kernel for MLA takes only these head sizes.
LATENT = transformers.DeepseekV2Config(
    **SIZES | {"num_key_value_heads": 4, "num_hidden_layers": 2},
    architectures=["DeepseekV2ForCausalLM"],
    kv_lora_rank=512,
    qk_rope_head_dim=64,
    q_lora_rank=None,
    first_k_dense_replace=2,
    rope_parameters={
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 2.0,
        "original_max_position_embeddings": 512,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
)
FLAGS = ("--skip-tokenizer-init", "--num-gpu-blocks-override", 80)
NGRAMS = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}'


def prompt_of(seed, count):
    return [token % VOCABULARY for token in tokens_for(seed, count)]


def build(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return model


def scramble(server):
    """Or a load that copied nothing could find the right KV still in its blocks."""
    for seed in range(100, 104):
        server.complete(prompt_of(seed, 1000), 1, cache_salt="scramble")
    server.forget()


def assert_same(loaded, computed):
    assert computed.cached == 0
    assert loaded.tokens == computed.tokens
    assert loaded.logprobs == pytest.approx(computed.logprobs, abs=1e-3)


def check_turns(server, **more):
    first = prompt_of(1, 500)
    reply = server.complete(first, 200, "chat", **more)
    assert reply.cached == 0
    second, fork = first + reply.tokens + prompt_of(2, 5), first[:400] + prompt_of(3, 5)
    for prompt, session, least in ((second, "chat", 700 - BLOCK), (fork, None, 256)):
        scramble(server)
        loaded = server.complete(prompt, 8, session, **more)
        assert loaded.cached >= least
        assert_same(loaded, server.complete(prompt, 8, cache_salt=f"fresh {session}", **more))
    assert "Recovered from KV load failure" not in server.log


@pytest.fixture
def daemon(make_daemon):
    return make_daemon(host_memory="256MiB", disk_size=0).start()


@pytest.mark.parametrize("split", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_sliding_and_full_layers_on_two_ranks(daemon, tmp_path, split):
    build(WINDOWED, tmp_path)
    with Server(
        daemon, *FLAGS, split, 2, "--max-num-batched-tokens", 200, model=tmp_path
    ) as server:
        # On a CPU, eager vLLM skips the warm-up that makes a later stage's input buffers.
        server.call("/collective_rpc", {"method": "execute_dummy_batch"})
        check_turns(server)


def test_mla_on_two_ranks_is_stored_once(daemon, tmp_path):
    build(LATENT, tmp_path)
    # With plain rope and its own CPU kernels, vLLM disagrees with transformers even on a miss.
    flags = ("--compilation-config", '{"custom_ops": ["none"]}', "--tensor-parallel-size", 2)
    with Server(daemon, *FLAGS, *flags, model=tmp_path) as server:
        server.complete(prompt_of(9, 300), 1)
        server.forget()
        token_bytes = 2 * (512 + 64) * 4
        # A whole chunk, and two tail blocks of 16 tokens that take five pages each.
        assert daemon.status()["tiers"]["host"]["used_bytes"] == 256 * token_bytes + 10 * 2**14
        check_turns(server)


def test_an_adapter_and_speculative_decoding(daemon, tmp_path):
    model = build(transformers.LlamaConfig(**SIZES), tmp_path / "base")
    lora = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "tuned")
    flags = ("--enable-lora", "--lora-modules", f"tuned={tmp_path / 'tuned'}")
    flags += ("--speculative-config", NGRAMS)
    with Server(daemon, *FLAGS, *flags, model=tmp_path / "base") as server:
        check_turns(server)
        check_turns(server, model="tuned")


def test_engines_that_each_hold_some_experts_agree_on_the_weights(daemon, tmp_path):
    """On a CPU, vLLM starts such engines, but can't run a pass in them."""
    build(transformers.MixtralConfig(**SIZES, num_local_experts=4), tmp_path)
    with Server(daemon, *FLAGS, "--data-parallel-size", 2, model=tmp_path) as server:
        first, second = re.findall(r"kvtier read new weights in .* s: (\w+)", server.log)
        assert first == second
