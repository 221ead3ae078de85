"""The KV shapes that benchmarks use. Only the shapes are those of the models named."""

from dataclasses import replace

from kvtier import ModelSpec

LLAMA_8B = ModelSpec("llama-3.1-8b", layers=32, kv_heads=8, head_dim=128, dtype="bfloat16")
TINY = ModelSpec("tiny", layers=2, kv_heads=2, head_dim=16, dtype="float16")
QWEN3_NEXT = ModelSpec(
    "qwen3-next-80b",
    layers=12,
    kv_heads=2,
    head_dim=256,
    dtype="bfloat16",
    state=[((8192, 3), "bfloat16"), ((32, 128, 128), "float32")] * 36,
)
TINY_HYBRID = replace(TINY, name="tiny-hybrid", state=[((4, 64, 64), "float32")])

GEOMETRIES = {
    spec.name: spec
    for spec in (
        LLAMA_8B,
        ModelSpec("llama-3.1-70b", layers=80, kv_heads=8, head_dim=128, dtype="bfloat16"),
        ModelSpec("qwen2.5-7b", layers=28, kv_heads=4, head_dim=128, dtype="bfloat16"),
        ModelSpec("smollm2-135m", layers=30, kv_heads=3, head_dim=64, dtype="bfloat16"),
        TINY,
    )
}


def find_geometry(text: str) -> ModelSpec:
    """A name in `GEOMETRIES`, or LAYERSxKV_HEADSxHEAD_DIM of 16-bit values."""
    if text in GEOMETRIES:
        return GEOMETRIES[text]
    parts = text.split("x")
    if len(parts) != 3 or not all(part.isdecimal() for part in parts):
        raise ValueError(
            f"{text!r} is not a shape like 32x8x128, or one of {', '.join(GEOMETRIES)}"
        )
    layers, kv_heads, head_dim = map(int, parts)
    return ModelSpec(text, layers, kv_heads, head_dim, "bfloat16")
