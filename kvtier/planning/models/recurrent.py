"""The state and the weights of a recurrent layer.

Most have a short convolution, which keeps its last inputs, and a matrix for each head.
"""

from collections.abc import Callable
from typing import NamedTuple

from kvtier.core.spec import DTYPE_BYTES
from kvtier.planning.models.architecture import Heads, Mixer, State
from kvtier.planning.models.config import Config
from kvtier.planning.models.layout import Block, has_delta_rule
from kvtier.planning.models.precision import Precision, own_dtype

CONVOLVED = ("inkling", "inkling2", "zaya")
"""Their attention layers have convolutions, and no other state."""


class _Recurrence(NamedTuple):
    """Sizes are in elements."""

    name: str
    parameters: int
    channels: tuple[Heads, ...] = ()
    """Of the convolution."""
    kernel: int = 1
    matrices: Heads | None = None
    dtype: str | None = None
    """Of the matrices, where vLLM does not take the model's."""


def recurrence(block: Block, precision: Precision) -> Mixer:
    config = block.config
    if config.kind in CONVOLVED:
        return Mixer(0, states=(_last_inputs(config, precision),))
    if (rule := RECURRENCES.get(config.kind)) is None:
        raise ValueError(f"the planner does not know the state of its {block.kind} layers")
    found = rule(config)
    # A draft that is rejected must be undone, so the convolution keeps its inputs too.
    kept_bytes = (found.kernel - 1 + precision.draft_tokens) * precision.model_bytes
    parts = [Heads(number, size * kept_bytes) for number, size in found.channels]
    dtype = None
    if found.matrices:
        dtype = precision.state or found.dtype or precision.model
        parts.append(Heads(found.matrices.number, found.matrices.size * DTYPE_BYTES[dtype]))
    states = [State(f"{found.name} in {dtype or precision.model}", tuple(parts), True, dtype)]
    if block.at + 1 in (config.counts("ple_layer_ids") or []):
        states.append(_ngram_convolution(config, precision))
    return Mixer(found.parameters, (), tuple(states))


def _mamba(config: Config) -> _Recurrence:
    width, state = config.width, config.count("mamba_d_state")
    inner = config.count("mamba_expand", 2) * width
    if config.kind != "jamba":
        inner = config.count("intermediate_size", inner)
    rank = -(-width // 16)
    if config.fields.get("mamba_dt_rank") != "auto":
        rank = config.count("mamba_dt_rank", rank)
    parameters = inner * (3 * width + 2 * rank + 3 * state)
    kernel = config.count("mamba_d_conv")
    return _Recurrence("Mamba state", parameters, (Heads(inner, 1),), kernel, Heads(inner, state))


def _mamba2(config: Config) -> _Recurrence:
    width, state = config.width, config.count("mamba_d_state")
    heads = config.count("num_heads" if config.kind == "mamba2" else "mamba_n_heads")
    if config.kind == "nemotron_h":
        inner = heads * config.count("mamba_d_head")
    else:
        inner = config.count("mamba_d_ssm", 0) or config.count("mamba_expand", 2) * width
    groups = Heads(config.count("mamba_n_groups"), 2 * state)
    return _Recurrence(
        "Mamba-2 state",
        width * (3 * inner + int(groups.on(1)) + heads),
        (Heads(heads, inner / heads), groups),
        config.count("mamba_d_conv"),
        Heads(heads, inner / heads * state),
        own_dtype(config, "mamba_ssm_cache_dtype") if config.kind == "nemotron_h" else None,
    )


def _delta_net(config: Config) -> _Recurrence:
    keys = Heads(config.count("linear_num_key_heads"), config.count("linear_key_head_dim"))
    values = Heads(config.count("linear_num_value_heads"), config.count("linear_value_head_dim"))
    is_chosen = config.kind not in ("qwen3_next", "olmo_hybrid")
    return _Recurrence(
        "gated DeltaNet state",
        config.width * int(2 * keys.on(1) + 3 * values.on(1) + 2 * values.number),
        (keys, keys, values),
        config.count("linear_conv_kernel_dim"),
        Heads(values.number, keys.size * values.size),
        own_dtype(config, "mamba_ssm_dtype") if is_chosen else None,
    )


def _kimi_delta(config: Config) -> _Recurrence:
    if config.table("linear_attn_config"):
        own = config.inner("linear_attn_config")
        heads, size = own.count("num_heads"), own.count("head_dim")
    else:
        own = config
        heads = config.count("linear_num_heads", config.count("num_attention_heads"))
        size = config.count("linear_head_dim", config.count("head_dim", 0) or None)
    kernel = own.count("short_conv_kernel_size", config.count("linear_conv_kernel_dim", 0) or None)
    # Each of its two gates is a whole matrix, or one of low rank.
    whole = 2 if config.kind == "bailing_hybrid" else own.flag("use_full_rank_gate")
    parameters = (4 + whole) * config.width * heads * size
    parameters += (2 - whole) * size * (config.width + heads * size)
    channels, matrices = (Heads(heads, 3 * size),), Heads(heads, size * size)
    return _Recurrence("Kimi delta state", parameters, channels, kernel, matrices, "float32")


def _lightning(config: Config) -> _Recurrence:
    heads, size = config.count("num_attention_heads"), config.head_dim
    parameters = 5 * config.width * heads * size
    return _Recurrence("linear attention state", parameters, matrices=Heads(heads, size * size))


def _ling(config: Config) -> _Recurrence:
    return _kimi_delta(config) if has_delta_rule(config) else _lightning(config)


def _short_convolution(config: Config) -> _Recurrence:
    channels = (Heads(config.count("conv_dim", config.width), 1),)
    kernel = config.count("conv_L_cache")
    return _Recurrence("convolution state", 4 * config.width**2, channels, kernel)


def _last_inputs(config: Config, precision: Precision) -> State:
    """Of convolutions inside an attention layer, as transformers keeps them."""
    if config.kind == "zaya":
        # It convolves Q and K, and delays half of V by a token.
        kept = config.count("cca_time0", 2) + config.count("cca_time1", 2) - 2
        heads = kept * (config.count("num_attention_heads") + config.kv_heads) + config.kv_heads / 2
        size_bytes = heads * config.head_dim * precision.model_bytes
    else:
        # Inkling convolves K, V and the outputs of both halves of a layer, in float32.
        kept = config.count("sconv_kernel_size", config.count("conv_kernel_size", 4))
        size_bytes = kept * 2 * (config.kv_heads * config.head_dim + config.width) * 4
    parts = (Heads(config.kv_heads, size_bytes / config.kv_heads),)
    return State("the last inputs of convolutions", parts, is_recurrent=False)


def _ngram_convolution(config: Config, precision: Precision) -> State:
    """Qwen4 adds embeddings of n-grams to some layers, through a dilated convolution."""
    kept = (config.count("ple_conv_kernel_size") - 1) * config.count("ngram_size")
    elements = (kept + precision.draft_tokens) * config.width * config.count("hc_count")
    size_bytes = (Heads(1, elements * precision.model_bytes),)
    return State(f"n-gram convolution state in {precision.model}", size_bytes)


_FAMILIES: dict[Callable[[Config], _Recurrence], str] = {
    _mamba: "falcon_mamba jamba mamba",
    _mamba2: "bamba falcon_h1 granitemoehybrid mamba2 nemotron_h zamba2",
    _delta_net: "lara_mini olmo_hybrid qwen3_5 qwen3_5_moe qwen3_next qwen4 qwen4_exp qwen4_moe",
    _kimi_delta: "glm5_next kimi_linear",
    _lightning: "minimax",
    _ling: "bailing_hybrid",
    _short_convolution: "lfm2 lfm2_moe lfm3",
}
RECURRENCES = {kind: rule for rule, kinds in _FAMILIES.items() for kind in kinds.split()}
