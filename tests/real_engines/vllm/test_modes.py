"""Launchers, drafts, quantised KV and images, with tiny random models in real vLLM.

A second turn after a restart of engine and daemon must equal one from vLLM's own live cache.
"""

import json

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import kvtier
from tests.real_engines.vllm.offline import RESET, ask, assert_as_live, do
from tests.real_engines.vllm.server import BLOCK, VERSION, Server
from tests.real_engines.vllm.test_models import FLAGS, LATENT, SIZES, VOCABULARY, build, prompt_of
from tests.support.daemon import wait_until

pytestmark = pytest.mark.timeout(1800)

HIT = 288
FIRST, MORE = prompt_of(7, 700), prompt_of(2, 5)
STORED = 704


@pytest.fixture
def daemon(make_daemon):
    return make_daemon(host_memory="256MiB", disk_size="256MiB").start()


@pytest.fixture
def llama(tmp_path):
    build(transformers.LlamaConfig(**SIZES), tmp_path / "model")
    return tmp_path / "model"


def check_restart(engines, daemon, folder, then=(), *, first=FIRST, colours=(), **options):
    """Gives the hit's length, and what the steps in `then` gave in the restarted engine."""
    steps = [("complete", first, 12, "chat", colours), ("go_on", MORE, 8, None, colours)]
    (none, reply, _), live = engines.run(daemon, folder, steps, **options)
    assert none == 0
    assert live[0] >= 0.9 * STORED
    daemon.restart()
    second = ("complete", first + reply + MORE, 8, "chat", colours)
    loaded, *others = engines.run(daemon, folder, [second, *then], **options)
    assert_as_live(loaded, live, STORED)
    return loaded[0], others


@pytest.mark.skipif(VERSION < (0, 35), reason="it needs the V2 model runner")
def test_prefill_context_ranks_agree(engines, daemon, tmp_path):
    """On a CPU, vLLM has no prefix cache for MLA. So the reply must be that of a whole prefill."""
    build(LATENT, folder := tmp_path / "model")
    options = {"launched": 2, "prefill_context_parallel_size": 2}
    options["compilation_config"] = {"custom_ops": ["none"]}
    engines.drive(daemon, folder, [ask(1, 0)], **options)
    daemon.restart()
    engines.drive(daemon, folder, [ask(1, HIT)], **options)


def test_launched_ranks_agree_through_updates_sleep_and_an_outage(engines, daemon, llama):
    script = [
        *(ask(1, 0), RESET, ask(1, HIT), do("sleep"), ask(1, HIT)),
        *(do("write", 2), RESET, ask(1, 0), do("write", 0.5), RESET, ask(1, HIT)),
        # One rank's update makes all of them read their weights.
        *(ask(2, 0), RESET, ask(3, 0), do("on_rank", 1, "apply_model", 2), ask(2, 0), RESET),
        *(do("on_rank", 1, "apply_model", 0.5), RESET, ask(2, HIT), RESET),
        *(do("begin_load", 1), (("reset", True), True), (("finish",), ["length"]), RESET),
        # vLLM recomputes on all ranks what one of them has failed to load.
        *(do("on_rank", 1, "fail_loads", True), ask(1, 0), do("fail_loads", False), RESET),
    ]
    batch = ("batch", list(range(1, 11)))
    steps = [*(step for step, _ in script), batch, ("reset",), batch]
    options = {"launched": 2, "tensor_parallel_size": 2}
    _, (*given, some, _, every) = check_restart(engines, daemon, llama, steps, **options)
    assert given == [expected for _, expected in script]
    assert [hit for hit, _ in some] == [HIT] * 3 + [0] * 7
    assert every == [[HIT, tokens] for _, tokens in some]
    kill = ("on_rank", 0, "run", "kill", "-KILL", str(daemon.process.pid))
    *_, none = engines.run(daemon, llama, [("ask", 1), ("reset",), kill, batch], **options)
    assert none == [[0, tokens] for _, tokens in some]


def test_a_launched_engine_of_one_rank(engines, daemon, llama):
    script = [ask(1, 0), do("sleep"), ask(1, HIT), do("write", 2), RESET, ask(1, 0)]
    _, given = check_restart(engines, daemon, llama, [step for step, _ in script], launched=1)
    assert given == [expected for _, expected in script]


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="vLLM's fp8 KV needs AVX-512"
)
def test_a_quantised_kv_cache(engines, daemon, llama):
    hit, _ = check_restart(engines, daemon, llama, kv_cache_dtype="fp8", dtype="bfloat16")
    assert hit == STORED
    engines.drive(daemon, llama, [(("hit", FIRST), 0)], kv_cache_dtype="fp8_e5m2", dtype="bfloat16")


def test_a_draft_model(engines, daemon, llama, tmp_path):
    build(transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1}), tmp_path / "draft")
    draft = {"method": "draft_model", "model": tmp_path / "draft", "num_speculative_tokens": 2}
    then = [("call", "scale_draft", 2), ("reset",), ("hit", FIRST)]
    hit, (*_, other) = check_restart(engines, daemon, llama, then, speculative_config=draft)
    assert (hit, other) == (STORED, 0)


def test_multi_token_prediction(engines, daemon, tmp_path):
    """MiMo is a Qwen2 with one more layer, which drafts."""
    folder = tmp_path / "model"
    build(transformers.Qwen2Config(**SIZES), folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    draft = {
        name.removeprefix("model.layers.0."): tensor.clone()
        for name, tensor in tensors.items()
        if name.startswith("model.layers.0.")
    }
    draft |= {f"{name}_layernorm.weight": torch.ones(128) for name in ("token", "hidden", "final")}
    draft["input_proj.weight"] = torch.randn(128, 256) / 16
    tensors |= {f"model.mtp_layers.0.{name}": tensor for name, tensor in draft.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    mtp = {"method": "mtp", "num_speculative_tokens": 1}
    assert check_restart(engines, daemon, folder, speculative_config=mtp)[0] == STORED - BLOCK


def build_qwen_vl(folder):
    """Its positions depend on the images before them. Gives the tokens that stand for one."""
    special = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    words = [*(f"w{number}" for number in range(VOCABULARY - 4)), *special]
    start, image, end, video = range(VOCABULARY - 4, VOCABULARY)
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0")),
        additional_special_tokens=special,
    )
    tokenizer.save_pretrained(folder)
    pixels = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
    pixels |= {"processor_class": "Qwen2VLProcessor", "min_pixels": 64**2, "max_pixels": 64**2}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    config = transformers.Qwen2VLConfig(
        text_config=SIZES | {"rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 0},
        vision_config={"depth": 1, "embed_dim": 64, "hidden_size": 128, "num_heads": 2}
        | {"patch_size": 4, "initializer_range": 0.1},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    return [start, image, end]


def test_another_image_misses_from_the_image_on(engines, daemon, tmp_path):
    image = build_qwen_vl(tmp_path / "model")
    # The image's 64 tokens lie across the end of the second chunk.
    text = [token % min(image) for token in FIRST]
    first = [*text[:480], *image, *text[546:]]
    then = [("reset",), ("complete", first, 4, None, ["blue"])]
    then += [("reset",), ("complete", first, 4, None, ["red"])]
    options = {"first": first, "colours": ["red"], "skip_tokenizer_init": False}
    options["limit_mm_per_prompt"] = {"image": 1, "video": 0}
    _, (_, blue, _, red) = check_restart(engines, daemon, tmp_path / "model", then, **options)
    # After a restart, a prompt that parts inside a whole chunk hits only the chunks before it.
    assert (blue[0], red[0]) == (256, 672)
    assert blue[2] != pytest.approx(red[2], abs=1e-3)


def test_data_parallel_engines_share_their_kv(engines, daemon, llama, monkeypatch):
    steps = [("complete", FIRST, 12, "chat"), ("go_on", MORE, 8)]
    (_, reply, _), live = engines.run(daemon, llama, steps)
    daemon.restart()
    # Each engine has its worker in its own process.
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    flags = ("--data-parallel-size", 2, "--api-server-count", 1)
    with Server(daemon, *FLAGS, *flags, model=llama) as server:
        # The second engine's hit has two blocks that only the first has computed.
        loaded = server.complete(FIRST + reply + MORE, 72, "chat", engine=0)
        assert_as_live((loaded.cached, loaded.tokens[:8], loaded.logprobs[:8]), live, STORED)
        third = FIRST + reply + MORE + loaded.tokens + MORE
        histories = daemon.cache(kvtier.ModelSpec(str(llama), 1, 1, 1, "uint8"))
        wait_until(lambda: len(histories.history("chat")) > len(third) - 8)
        live = server.complete(third, 8, engine=0)
        loaded = server.complete(third, 8, "chat", engine=1)
        assert loaded.cached == live.cached == STORED + 2 * BLOCK
        assert_as_live(*((it.cached, it.tokens, it.logprobs) for it in (loaded, live)), STORED)
