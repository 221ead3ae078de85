"""What prefill and the tiers are taken to cost until they are measured.

One prefill curve is published: Llama-3.1-8B on an H100. Every other one is derived from it, by
the ratio of operations per token and of peak speed.
"""

import re
from typing import NamedTuple

from kvtier.core.spec import ModelSpec, is_state, layer_groups


class Prefill(NamedTuple):
    """Tokens `s..e` take `a(e-s) + b(e²-s²)` seconds."""

    a: float
    b: float
    source: str
    is_guess: bool = False
    """Neither a profile nor a timing is behind it."""

    def seconds(self, start: float, end: float) -> float:
        return (end - start) * (self.a + self.b * (end + start))


class Link(NamedTuple):
    latency_seconds: float
    bytes_per_second: float


class ModelShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int
    width: int
    mlp_width: int

    @property
    def weights(self) -> int:
        """Those that every token passes through, so without the embeddings."""
        attention = 2 * self.width + 2 * self.kv_heads * self.head_dim
        return self.layers * self.width * (attention + 3 * self.mlp_width)


# Source: pytorch/torchtune, torchtune/models/{llama3_1,qwen2_5}/_model_builders.py.
MODELS = {
    "llama-3.1-8b": ModelShape(32, 8, 128, 4096, 14336),
    "llama-3.1-70b": ModelShape(80, 8, 128, 8192, 28672),
    "llama-3.1-405b": ModelShape(126, 8, 128, 16384, 53248),
    "qwen2.5-7b": ModelShape(28, 4, 128, 3584, 18944),
    "qwen2.5-14b": ModelShape(48, 8, 128, 5120, 13824),
    "qwen2.5-32b": ModelShape(64, 8, 128, 5120, 27648),
    "qwen2.5-72b": ModelShape(80, 8, 128, 8192, 29568),
}
# Peak dense bf16 TFLOPS. Source: pytorch/torchtitan, torchtitan/tools/utils.py.
GPUS = {"a100": 312, "l40s": 362, "h100": 989, "h200": 989, "b200": 2250, "mi300x": 1300}
# Host: the post that PUBLISHED cites, for copies of 2 MB. The other figures are assumptions.
LINKS = {
    "gpu": Link(0.0005, 500e9),
    "host": Link(0.001, 48e9),
    "peer": Link(0.002, 3e9),
    "disk": Link(0.002, 6e9),
    "s3": Link(0.05, 1e9),
}
PUBLISHED = Prefill(21.3e-6, 0.47e-9, "vLLM blog, 2026-01-08: Llama-3.1-8B on an H100")


def profile(model: str, gpu: str = "h100", ranks: int = 1) -> Prefill:
    """The prefill of one of `MODELS`, spread over `ranks` of one of `GPUS`."""
    if (model, gpu, ranks) == ("llama-3.1-8b", "h100", 1):
        return PUBLISHED
    source = f"derived for {model} on {ranks} x {gpu} from Llama-3.1-8B on an H100"
    return Prefill(*_scaled(MODELS[model], gpu, ranks), source)


def prior(spec: ModelSpec, gpu: str = "h100") -> Prefill:
    """The profile that the spec's name and depth match, or else a guess from its geometry."""
    if is_state(spec):
        a, b = _scaled(MODELS["llama-3.1-8b"], gpu, spec.ranks)
        return Prefill(a, b, "guessed: recurrent state tells no size", is_guess=True)
    name, layers = _letters(spec.name), spec.stripes[0] if spec.stripes else spec.layers
    for known, model in MODELS.items():
        if _letters(known) in name and model.layers == layers:
            return profile(known, gpu, spec.ranks)
    group = layer_groups(spec)[0]
    model = guess(layers, group.kv_heads * spec.ranks, group.head_dim)
    return Prefill(*_scaled(model, gpu, spec.ranks), "guessed from the geometry", is_guess=True)


def guess(layers: int, kv_heads: int, head_dim: int) -> ModelShape:
    """KV tells no width, so take Llama's proportions: four query heads to a KV head."""
    width = min(4 * kv_heads * head_dim, 8192)
    return ModelShape(layers, kv_heads, head_dim, width, width * 7 // 2)


def derive(weights: float, attention_width: float, gpu: str, ranks: int) -> tuple[float, float]:
    """A prefill's `a` and `b`. `attention_width` is heads times their size, summed over layers."""
    known = MODELS["llama-3.1-8b"]
    slower = GPUS["h100"] / (GPUS[gpu] * ranks)
    return (
        PUBLISHED.a * slower * weights / known.weights,
        PUBLISHED.b * slower * attention_width / (known.layers * known.width),
    )


def _scaled(model: ModelShape, gpu: str, ranks: int) -> tuple[float, float]:
    return derive(model.weights, model.layers * model.width, gpu, ranks)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
