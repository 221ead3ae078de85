"""A conversation that returns to a transformers model: the time to its first token, and its logits.

The weights are seeded and random, which costs the same time, unless GPU_MODEL names a checkpoint.
"""

import os
import time
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from kvtier.engines.transformers import SessionModel
from kvtier_bench.daemon import launch
from kvtier_bench.errors import require
from kvtier_bench.gpu.parts import (
    Fact,
    Findings,
    Profile,
    Setup,
    require_fast_paths,
    wait_for_pinning,
)
from kvtier_bench.report import milliseconds
from kvtier_bench.targets import Row

_SESSION = "bench"
# One connection may lease a quarter of the host tier.
_POOL_CONTEXTS = 5
_TIMEOUT_SECONDS = 60.0


class _Turn(NamedTuple):
    seconds: float
    """Until the logits of its first token are on the host."""
    logits: torch.Tensor
    cache: Any


def _load_model(setup: Setup) -> tuple[Any, str]:
    dtype = torch.float32 if setup.device == "cpu" else torch.bfloat16
    model: Any
    torch.manual_seed(0)
    if folder := os.environ.get("GPU_MODEL"):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, local_files_only=True)
        name = folder
    else:
        shape: dict[str, Any] = setup.sizes.model
        config = LlamaConfig(**shape, max_position_embeddings=131_072)
        with torch.device(setup.device):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]
        name = "a Llama with seeded random weights"
    return model.to(setup.device).eval(), f"{name}, {model.num_parameters():,} parameters, {dtype}"


class _Conversation:
    def __init__(self, setup: Setup, model: Any) -> None:
        self._setup, self._model = setup, model
        self.context = self.draw(setup.sizes.context_tokens)

    def draw(self, count: int) -> torch.Tensor:
        return torch.randint(self._model.config.vocab_size, (1, count), device=self._setup.device)

    def next_prompt(self) -> torch.Tensor:
        return torch.cat([self.context, self.draw(self._setup.sizes.new_tokens)], dim=1)

    def alone(self, prompt: torch.Tensor, **options: Any) -> _Turn:
        return self._time(self._model.generate, prompt, **options)

    def cached(self, chat: SessionModel, prompt: torch.Tensor) -> _Turn:
        return self._time(lambda ids, **options: chat.generate(_SESSION, ids, **options), prompt)

    def returning(self, chat: SessionModel, prompt: torch.Tensor) -> _Turn:
        turn, restored = self.cached(chat, prompt), chat.restored
        loaded, count = restored.by_tier.get("host", 0) if restored else 0, self.context.shape[1]
        require(loaded >= count, f"a turn loaded {loaded} of {count} tokens from the host tier")
        return turn

    @torch.no_grad()
    def continued(self, prompt: torch.Tensor, cache: Any) -> _Turn:
        """From KV that never left the GPU, in the same passes as a returning turn."""
        new = prompt[:, self.context.shape[1] : -1]
        self._model(input_ids=new, cache=cache, use_cache=True, logits_to_keep=1)
        return self.alone(prompt, cache=cache)

    def _time(self, generate: Any, prompt: torch.Tensor, **options: Any) -> _Turn:
        seen = []

        def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            seen.append((scores.float().cpu(), time.perf_counter()))
            return scores

        options |= {"attention_mask": torch.ones_like(prompt), "logits_processor": [note]}
        self._setup.wait_for_device()
        began = time.perf_counter()
        output = generate(
            prompt, max_new_tokens=1, do_sample=False, return_dict_in_generate=True, **options
        )
        logits, ended = seen[0]
        return _Turn(ended - began, logits, output.cache)


def _distance(turn: _Turn, reference: _Turn) -> float:
    return float((turn.logits - reference.logits).norm() / reference.logits.norm())


def _check(conversation: _Conversation, chat: SessionModel) -> Findings:
    """The first two turns. Logits may differ by rounding, as those of one long prefill do."""
    count, prompt = conversation.context.shape[1], conversation.next_prompt()
    first = conversation.cached(chat, conversation.context)
    second = conversation.returning(chat, prompt)
    for saved, restored in zip(first.cache.layers, second.cache.layers, strict=True):
        for ours, theirs in ((saved.keys, restored.keys), (saved.values, restored.values)):
            is_exact = torch.equal(ours[:, :, :count], theirs[:, :, :count])
            require(is_exact, "a returning turn's KV is not that of the turn before")
    live = conversation.continued(prompt, first.cache)
    wrong = conversation.alone(torch.cat([conversation.draw(count), prompt[:, count:]], dim=1))
    turns = {"restored": second, "prefilled": conversation.alone(prompt), "wrong": wrong}
    errors = {name: _distance(turn, live) for name, turn in turns.items()}
    note = "relative errors against the live cache: "
    note += ", ".join(f"{name} {error:.2g}" for name, error in errors.items())
    rounding = max(errors["prefilled"], torch.finfo(first.cache.layers[0].keys.dtype).eps)
    what = "the logits' error with restored KV / with prefill"
    yield Row(what, errors["restored"] / rounding, "at most", 2.0, "ratio", note, errors)
    what = "the logits' error with a wrong context / with prefill"
    yield Row(what, errors["wrong"] / rounding, "at least", 4.0, "ratio", "the control", errors)
    yield Fact("the first returning turn, before pinning", f"{milliseconds(second.seconds)} ms")


def _context_bytes(model: Any, tokens: int) -> int:
    config = model.config
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    return int(2 * config.num_hidden_layers * heads * head_dim * model.dtype.itemsize * tokens)


def run(setup: Setup) -> Findings:
    model, name = _load_model(setup)
    yield Fact("the model", name)
    conversation, sizes = _Conversation(setup, model), setup.sizes
    host_memory = _POOL_CONTEXTS * _context_bytes(model, sizes.context_tokens)
    with (
        launch(setup.folder, host_memory=host_memory, disk_size=0) as daemon,
        daemon.client() as client,
    ):
        chat = SessionModel(model, client, timeout=_TIMEOUT_SECONDS)
        yield from _check(conversation, chat)
        wait_for_pinning()

        def returning() -> float:
            return conversation.returning(chat, conversation.next_prompt()).seconds

        series = setup.pairs(
            returning, lambda: conversation.alone(conversation.next_prompt()).seconds
        )
        figures = series.latency()
        ours, prefill = figures["p50_seconds"], figures["baseline_p50_seconds"]
        note = f"{milliseconds(ours)} and {milliseconds(prefill)} ms"
        what = f"first token of a turn after {sizes.context_tokens:,} tokens / by prefill"
        yield Row(what, series.time_ratio, "at most", 0.5, "ratio", note, figures)
        require_fast_paths(daemon)
        yield Profile("returning-turn", returning)
