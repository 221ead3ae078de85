"""Each way to change a real server's weights, beside a server that shares the daemon."""

import json
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.real_engines.sglang.models import ids, tiny
from tests.real_engines.sglang.server import ADMIN_KEY, HICACHE, PAGE
from tests.support.tls import free_port

FLAGS = ["--skip-tokenizer-init", "--admin-api-key", ADMIN_KEY]
LATER = ["--enable-hierarchical-cache", *HICACHE.split()]
ALL = 4 * PAGE
_seeds = count()


def prompt():
    return ids(next(_seeds), ALL + 5)


def loaded(server, tokens, **body):
    """The tokens that came from kvtier, once the reply has matched one that nothing can hit."""
    server.forget()
    reply, chances, found = server.generate(tokens, **body)
    expected = server.generate(tokens, cache_salt=secrets.token_hex(8), **body)
    assert (reply, chances) == (expected[0], pytest.approx(expected[1], abs=1e-3))
    server.forget()
    return found


def tensors_in(folder):
    return list(load_file(f"{folder}/model.safetensors").items())


def from_disk(server, folder):
    server.post("/update_weights_from_disk", model_path=folder)


def send(server, tensors, ranks=1):
    from sglang.srt.utils import MultiprocessingSerializer

    # The default way to share a tensor reaches only this process's children.
    torch.multiprocessing.set_sharing_strategy("file_system")
    copies = [[(name, tensor.clone()) for name, tensor in tensors] for _ in range(ranks)]
    sent = [MultiprocessingSerializer.serialize(copy, output_str=True) for copy in copies]
    server.post("/update_weights_from_tensor", serialized_named_tensors=sent, flush_cache=False)


def from_tensors(server, folder, ranks=1):
    """As trainers do: a flush first, and none with each bucket."""
    tensors = tensors_in(folder)
    server.post("/pause_generation")
    server.forget()
    server.post("/begin_weight_update")
    send(server, tensors[:9], ranks)
    send(server, tensors[9:], ranks)
    server.post("/end_weight_update")
    server.post("/continue_generation")


def from_a_trainer(server, folder):
    from sglang.srt.utils import init_custom_process_group

    port, tensors = free_port(), tensors_in(folder)
    shared = {"world_size": 2, "backend": "gloo", "group_name": "trainer"}
    meeting = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1}
    with ThreadPoolExecutor(1) as pool:
        joined = pool.submit(server.post, "/init_weights_update_group", **meeting, **shared)
        group = init_custom_process_group(init_method=f"tcp://127.0.0.1:{port}", rank=0, **shared)
        joined.result()
        server.post("/begin_weight_update")
        received = pool.submit(
            server.post,
            "/update_weights_from_distributed",
            names=[name for name, _ in tensors],
            dtypes=["float32"] * len(tensors),
            shapes=[list(tensor.shape) for _, tensor in tensors],
            group_name="trainer",
        )
        for _, tensor in tensors:
            group.broadcast(tensor, 0).wait()
        received.result()
    server.post("/end_weight_update")


def while_released(server, folder):
    server.post("/release_memory_occupation")
    server.post("/resume_memory_occupation", tags=["weights"])
    from_disk(server, folder)
    server.post("/resume_memory_occupation")


def test_updates_resets_and_copies(serve, make_daemon, tmp_path):
    daemon = make_daemon().start()
    first = tiny(tmp_path / "first", "llama")
    ours = serve(first, daemon, FLAGS, waits=False)
    copy = shutil.copytree(first, tmp_path / "copy", dirs_exist_ok=True)
    theirs = serve(copy, daemon, [*FLAGS, "--context-length", "512", "--weight-version", "9"])
    ours.wait()
    known = prompt()
    assert [loaded(ours, known), loaded(theirs, known)] == [0, ALL]

    for calls in (
        ["/hicache/storage-backend/clear"],
        ["/release_memory_occupation", "/resume_memory_occupation"],
        ["/pause_generation", "/continue_generation"],
    ):
        for call in calls:
            ours.post(call)
        new = prompt()
        assert [loaded(ours, known), loaded(ours, new), loaded(theirs, new)] == [ALL, 0, ALL], calls

    for seed, update in enumerate((from_disk, from_tensors, from_a_trainer, while_released), 1):
        folder, new = tiny(tmp_path / update.__name__, "llama", seed), prompt()
        update(ours, folder)
        # With no flush after the update, but for its own.
        assert ours.generate(new)[2] == 0
        assert [loaded(ours, known), loaded(ours, new)] == [0, ALL], update
        assert [loaded(theirs, known), loaded(theirs, new)] == [ALL, 0], update
        from_disk(theirs, folder)
        assert loaded(theirs, known) == ALL, update

    # SGLang keeps the old KV of the head, and computes the tail from it.
    folder, new = tiny(tmp_path / "unflushed", "llama", 9), prompt()
    ours.generate(new[: 2 * PAGE + 1], 1)
    ours.post("/update_weights_from_disk", model_path=folder, flush_cache=False)
    ours.generate(new)
    from_disk(theirs, folder)
    theirs.generate(new[: 2 * PAGE + 1], 1)
    ours.forget()
    assert [loaded(theirs, new), loaded(ours, new)] == [2 * PAGE, ALL]

    assert daemon.invalidate("llama-4x128")["chunks"]
    assert [loaded(theirs, new), loaded(ours, new), loaded(ours, known)] == [0, 0, 0]
    assert loaded(theirs, known) == ALL
    for server in (ours, theirs):
        assert "Traceback" not in server.log.read_text().split("ready to roll")[1]


def test_a_change_in_one_shard_renames_the_kv_of_all_ranks(serve, make_daemon, tmp_path):
    daemon, folder = make_daemon().start(), tiny(tmp_path, "llama")
    server, known = serve(folder, daemon, [*FLAGS, "--tp-size", "2"]), prompt()
    assert [loaded(server, known), loaded(server, known)] == [0, ALL]
    name = "model.layers.0.mlp.up_proj.weight"
    original = dict(tensors_in(folder))[name]
    changed = original.clone()
    # These rows are the second rank's.
    changed[-8:] *= -3
    for tensor, expected in ((changed, [0, ALL]), (original, [ALL, ALL])):
        server.post("/begin_weight_update")
        send(server, [(name, tensor)], ranks=2)
        server.post("/end_weight_update")
        assert [loaded(server, known), loaded(server, known)] == expected


def lora(base, folder, seed):
    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(folder)
    return str(folder)


def test_adapters_and_a_backend_that_is_attached_later(serve, make_daemon, tmp_path):
    daemon, base = make_daemon().start(), tiny(tmp_path / "base", "llama")
    path = lora(base, tmp_path / "adapter", 1)
    flags = [*FLAGS, "--enable-lora", "--lora-backend", "torch_native", "--lora-paths", f"a={path}"]
    ours, known = serve(base, daemon, flags), prompt()
    # In place, between its load and its first request.
    other = lora(base, tmp_path / "other", 2)
    with open(f"{path}/adapter_model.safetensors", "r+b") as file:
        file.write((tmp_path / "other/adapter_model.safetensors").read_bytes())
    assert [loaded(ours, known), loaded(ours, known, lora_path="a")] == [0, 0]

    theirs = serve(base, None, [*flags, *LATER])
    theirs.generate(known)
    settings = {"address": daemon.address, "timeout": 60, "prefetch_threshold": PAGE}
    theirs.post(
        "/hicache/storage-backend",
        "PUT",
        hicache_storage_backend="kvtier",
        hicache_storage_backend_extra_config_json=json.dumps(settings),
        hicache_storage_prefetch_policy="wait_complete",
    )
    new = prompt()
    theirs.generate(new)
    theirs.forget()
    assert [loaded(ours, new), loaded(theirs, known)] == [ALL, ALL]
    assert loaded(theirs, known, lora_path="a") == 0

    ours.post("/load_lora_adapter", lora_name="b", lora_path=other)
    theirs.post("/unload_lora_adapter", lora_name="a")
    theirs.post("/load_lora_adapter", lora_name="a", lora_path=lora(base, tmp_path / "again", 1))
    assert [loaded(ours, known, lora_path="b"), loaded(theirs, known, lora_path="a")] == [ALL, ALL]
