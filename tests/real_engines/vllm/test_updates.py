"""Weights and adapters that change under a tiny random Llama, in real vLLM.

Each `ask` gives its hit, or "wrong" if its reply is not that of a prefill with nothing cached.
"""

import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import kvtier
from tests.real_engines.vllm.offline import RESET, ask, do
from tests.real_engines.vllm.server import VERSION
from tests.real_engines.vllm.test_models import SIZES, build

pytestmark = pytest.mark.timeout(1800)

HIT = 288


@pytest.fixture
def daemon(make_daemon):
    return make_daemon(host_memory="256MiB", disk_size=0).start()


@pytest.fixture
def folder(tmp_path):
    build(transformers.LlamaConfig(**SIZES), tmp_path / "model")
    return tmp_path / "model"


def test_updates_resets_and_the_exit_in_the_trainer_s_process(engines, daemon, folder, tmp_path):
    admin = Path(sys.executable).with_name("kvtier-admin")
    invalidate = ("env", f"KVTIER_ADDRESS={daemon.address}", admin, "invalidate", "llama-4x128")
    script = [
        *(ask(1, 0), RESET, ask(1, HIT), do("sleep"), ask(1, HIT)),
        *(do("run", *invalidate), RESET, ask(1, 0), RESET, ask(1, HIT)),
        *(do("apply_model", 2), RESET, ask(1, 0), ask(2, 0), RESET, ask(1, HIT)),
        *(do("write", 2), RESET, ask(1, 0), do("write", 0.25), RESET, ask(1, HIT)),
        *(do("call", "replace_packed", 2), RESET, ask(1, 0), do("call", "replace_packed", 0.5)),
        *(RESET, ask(1, HIT)),
        # With no reset, vLLM's own cache gives the old weights' KV, which must go no further.
        *(do("apply_model", 8), ask(1, "wrong"), RESET, ask(1, 0)),
        # Nor must that of a request that runs across an update.
        *(do("begin", 3, 8, 3), do("apply_model", 0.125), (("finish",), ["length"])),
        *(RESET, ask(3, 0), RESET),
        *(do("begin_load", 1), (("reset", True), True), (("finish",), ["length"]), RESET),
        *(do("begin_load", 1), do("sleep"), ask(1, HIT)),
        *(do("begin_session", 4, "asleep"), do("sleep")),
        *(do("begin_session", 5, "last"), do("abort", 5)),
    ]
    engines.drive(daemon, folder, script)
    histories = daemon.cache(kvtier.ModelSpec(str(folder), 1, 1, 1, "uint8"))
    assert all(len(histories.history(name)) > 300 for name in ("asleep", "last"))

    # Another process, on a copy of the folder, with settings that leave the KV as it is.
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    script = [ask(1, HIT), ask(5, HIT), ask(2, 0), do("call", "scale_in_worker", 2), ask(1, HIT)]
    script += [do("sleep"), ask(1, HIT), do("apply_model", 16), ask(1, 0)]
    engines.drive(
        daemon, copy, script, in_process=False, max_model_len=512, enable_prefix_caching=False
    )


def quantise(folder):
    """To int8 weights and activations, in the format of compressed-tensors."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[f"{name}_scale"] = tensors[name].abs().amax(1, keepdim=True) / 126
        tensors[name] = (tensors[name] / scale).round().to(torch.int8)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(config))


def test_int8_weights_that_only_their_kernel_has(engines, daemon, folder):
    quantise(folder)
    script = [ask(1, 0), RESET, ask(1, HIT), do("call", "replace_int8", 1), RESET, ask(1, 0)]
    engines.drive(daemon, folder, [*script, do("call", "replace_int8", 0), RESET, ask(1, HIT)])


def test_an_update_on_two_ranks(engines, daemon, folder, tmp_path):
    torch.manual_seed(1)
    other = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SIZES))
    other.save_pretrained(tmp_path / "other")
    script = [ask(1, 0), RESET, ask(1, HIT), do("apply_model", 2), RESET, ask(1, 0)]
    script += [do("apply_model", 0.5), do("sleep"), ask(1, HIT)]
    # Later releases refuse to reload a weight that a CPU kernel has taken.
    if VERSION < (0, 35):
        script += [do("reload", tmp_path / "other"), RESET, ask(1, 0)]
        script += [do("reload", folder), RESET, ask(1, HIT)]
    engines.drive(daemon, folder, script, in_process=False, tensor_parallel_size=2)


def test_an_eagle_draft_is_in_the_key_and_costs_a_hit_its_last_block(
    engines, daemon, folder, tmp_path
):
    draft = tmp_path / "eagle"
    model = build(transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1}), draft)
    weights = dict(model.model.state_dict(), **{"fc.weight": torch.randn(128, 256) / 16})
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    safetensors.torch.save_file(weights, draft / "model.safetensors")
    script = [ask(1, 0), RESET, ask(1, HIT - 32), do("call", "scale_draft", 2), RESET, ask(1, 0)]
    script += [do("call", "scale_draft", 0.5), RESET, ask(1, HIT - 32)]
    speculative = {"method": "eagle", "model": str(draft), "num_speculative_tokens": 2}
    engines.drive(daemon, folder, script, speculative_config=speculative)


def test_an_adapter_is_named_by_what_was_loaded(engines, daemon, folder, tmp_path):
    for seed in (1, 2, 3):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.manual_seed(seed)
        lora = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(model, lora).save_pretrained(tmp_path / str(seed))
    live = tmp_path / "live"

    def adapter(number, path, **more):
        return {"lora_name": f"{number}", "lora_int_id": number, "lora_path": str(path), **more}

    def rewrite(seed):
        return do("copy", tmp_path / str(seed), live)

    ours, in_place = adapter(9, live), adapter(9, live, load_inplace=True)
    first, second, third = (adapter(seed, tmp_path / str(seed)) for seed in (1, 2, 3))
    script = [
        # Rewritten between its load and its first request.
        *(ask(1, 0), rewrite(1), (("add_lora", ours), True), rewrite(2), ask(1, 0, ours)),
        *(ask(1, 0, second), ask(1, HIT, first)),
        # vLLM has evicted it for those two, and reads the new files.
        *(RESET, ask(1, HIT, ours), ask(2, 0, ours), ask(2, HIT, second), ask(2, 0, first)),
        *(RESET, ask(2, HIT, ours), rewrite(3), RESET, ask(2, 0, in_place), ask(2, HIT, third)),
        *(RESET, ask(1, HIT)),
    ]
    engines.drive(daemon, folder, script, enable_lora=True)
