"""The codec on a real model's KV: how much it saves, how fast it decodes, and what int8 costs.

The KV is SmolLM2-135M's for three pages of English prose, rounded to bf16. The KL divergence is
over the next 64 tokens of each.
"""

import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import zstandard

from kvtier.core.spec import ModelSpec, block_bytes
from kvtier.tiers import codec_blocks
from kvtier.tiers.base import Buffers
from kvtier.tiers.buffers import gather, total_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOPICS = ("types", "compound", "specialnames")
"""English prose that every Python has: pages of the language reference."""
_CONTEXT_TOKENS = 512
_SCORED_TOKENS = 64
_REPEATS = 7


def run(progress: Callable[[str], None]) -> dict[str, Any]:
    """Needs the `transformers` extra. Raises OSError if the model can't be had."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

    progress(f"loading {MODEL}")
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    # bfloat16 arithmetic is slow on most processors, so only the KV is rounded to it.
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = model.config
    layers, heads = config.num_hidden_layers, config.num_key_value_heads
    spec = ModelSpec(MODEL, layers, heads, config.head_dim, "bfloat16", lossy="int8")

    def log_probabilities(chunks: list[memoryview], tokens: Any) -> Any:
        parts = [torch.frombuffer(chunk, dtype=torch.bfloat16) for chunk in chunks]
        kv = torch.cat([part.view(layers, 2, 1, heads, -1, spec.head_dim) for part in parts], -2)
        cache = DynamicCache([(k, v) for k, v in kv.float()], config=config)
        return model(tokens, past_key_values=cache).logits[0].double().log_softmax(-1)

    chunks: list[memoryview] = []
    divergences: list[float] = []
    int8_bytes = 0
    with torch.inference_mode():
        for topic in _TOPICS:
            progress(f"KV and KL divergence for the text {topic!r}")
            tokens = tokenizer(topics[topic][:8000], return_tensors="pt").input_ids
            cache = model(tokens[:, :_CONTEXT_TOKENS], logits_to_keep=1).past_key_values
            kv = torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])
            exact = [
                part.contiguous().view(torch.uint8).flatten().numpy().data
                for part in torch.split(kv.bfloat16(), spec.chunk_tokens, -2)
            ]
            coded = [
                _required(codec_blocks.encode_int8([chunk], spec, _tokens(chunk, spec)))
                for chunk in exact
            ]
            rounded = [_decoded(*pair)[0] for pair in zip(coded, exact, strict=True)]
            scored = tokens[:, _CONTEXT_TOKENS : _CONTEXT_TOKENS + _SCORED_TOKENS]
            ours, theirs = log_probabilities(exact, scored), log_probabilities(rounded, scored)
            divergences += (ours.exp() * (ours - theirs)).sum(-1).tolist()
            int8_bytes += sum(map(total_bytes, coded))
            chunks += exact

    progress("timing the lossless codec and plain zstd")
    return {
        "model": MODEL,
        "dtype": spec.dtype,
        "kv_bytes": total_bytes(chunks),
        **_lossless(chunks),
        "int8_ratio": total_bytes(chunks) / int8_bytes,
        "int8_kl_mean": statistics.fmean(divergences),
        "int8_kl_max": max(divergences),
        "int8_scored_tokens": len(divergences),
    }


def _tokens(chunk: memoryview, spec: ModelSpec) -> int:
    return len(chunk) // block_bytes(spec)


def _required(coded: Buffers | None) -> Buffers:
    if coded is None:
        raise RuntimeError("the codec did not shrink real KV")
    return coded


def _decoded(coded: Buffers, like: memoryview) -> tuple[memoryview, float]:
    """The chunk, and the seconds that it took to decode as a tier does it."""
    into = np.ones(len(like), np.uint8).data
    coded_bytes = len(gather(coded, into))
    began = time.perf_counter()
    codec_blocks.decode([into], coded_bytes)
    return into, time.perf_counter() - began


def _plain_seconds(frame: bytes, like: memoryview) -> float:
    """Into memory that is already faulted in, as the codec's is."""
    into = np.ones(len(like), np.uint8).data
    reader = zstandard.ZstdDecompressor().stream_reader(frame)
    began = time.perf_counter()
    count = reader.readinto(into)
    seconds = time.perf_counter() - began
    if count != len(like):
        raise RuntimeError("plain zstd decoded only part of a chunk")
    return seconds


def _lossless(chunks: list[memoryview]) -> dict[str, float]:
    frames = [zstandard.ZstdCompressor(level=1).compress(chunk) for chunk in chunks]
    encode, decode, plain = [], [], []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        coded = [_required(codec_blocks.encode_planes([chunk], 2)) for chunk in chunks]
        encode.append(time.perf_counter() - began)
        decoded = list(map(_decoded, coded, chunks))
        if [bytes(chunk) for chunk, _ in decoded] != list(map(bytes, chunks)):
            raise RuntimeError("the lossless codec changed a byte")
        decode.append(sum(seconds for _, seconds in decoded))
        plain.append(sum(map(_plain_seconds, frames, chunks)))
    size_bytes = total_bytes(chunks)
    return {
        "lossless_ratio": size_bytes / sum(map(total_bytes, coded)),
        "zstd1_ratio": size_bytes / sum(map(len, frames)),
        "encode_gb_per_second": size_bytes / 1e9 / statistics.median(encode),
        "decode_gb_per_second": size_bytes / 1e9 / statistics.median(decode),
        "zstd1_decode_gb_per_second": size_bytes / 1e9 / statistics.median(plain),
        "decode_over_zstd1": statistics.median(plain) / statistics.median(decode),
    }
