"""The dtypes of a model's KV, state and weights, from its config and the engine's settings."""

from typing import NamedTuple, Self

from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import DTYPE_BYTES, dtype_name
from kvtier.planning.models.architecture import ParameterCounts
from kvtier.planning.models.config import Config

_METHOD_BITS = {"fp8": 8.0, "fbgemm_fp8": 8.0, "mxfp4": 4.25}
_ALGORITHM_BITS = {"FP8": 8.0, "MXFP8": 8.25, "NVFP4": 4.5, "W4A16_NVFP4": 4.5}
_EXCLUSIONS = ("ignore", "exclude_modules", "modules_to_not_convert")


class Serving(NamedTuple):
    """The engine's settings. None is its default."""

    dtype: str | None = None
    state_dtype: str | None = None
    draft_tokens: int = 0

    @classmethod
    def from_flags(cls, dtype: str | None, state_dtype: str | None, draft_tokens: int) -> Self:
        kv, state = (it if it is None else dtype_name(it.lower()) for it in (dtype, state_dtype))
        if state and DTYPE_BYTES[state] == 1:
            raise InvalidArgument("--state-dtype must be fp32, fp16 or bf16")
        return cls(kv, state, draft_tokens)


class Precision(NamedTuple):
    model: str
    """What it computes in."""
    kv: str
    is_kv_chosen: bool
    state: str | None
    """Of the recurrent matrices, if a setting has chosen it."""
    draft_tokens: int

    @property
    def kv_bytes(self) -> int:
        return DTYPE_BYTES[self.kv]

    @property
    def model_bytes(self) -> int:
        return DTYPE_BYTES[self.model]


def precision_of(config: Config, serving: Serving) -> Precision:
    # A dtype of 8 bits is that of the weights or of the KV. The model computes in more.
    wide = (name for name in (serving.dtype, own_dtype(config)) if name and DTYPE_BYTES[name] > 1)
    model = next(wide, "bfloat16")
    usual = dtype_name("fp8") if config.kind == "deepseek_v4" else model
    kv = serving.dtype or calibrated_kv(config) or usual
    return Precision(
        model, kv, serving.dtype is not None, serving.state_dtype, serving.draft_tokens
    )


def own_dtype(config: Config, field: str = "dtype") -> str | None:
    name = str(config.fields.get(field) or "auto").lower()
    return None if name == "auto" else dtype_name(name)


def calibrated_kv(config: Config) -> str | None:
    """vLLM quantizes the KV of a checkpoint that has scales for it."""
    settings = config.inner("quantization_config")
    scheme = settings.fields.get("kv_cache_scheme") or settings.fields.get("kv_cache_quant_algo")
    if (scheme.get("num_bits") if isinstance(scheme, dict) else scheme) in (8, "FP8", "fp8"):
        return dtype_name("fp8")
    if scheme and scheme != "none":
        raise ValueError("the planner does not know how it quantizes its KV, and needs --dtype")
    return None


def weight_bytes(config: Config, weights: ParameterCounts, precision: Precision) -> tuple[int, str]:
    """And how they are stored, in words."""
    plain = 8 * min(max(DTYPE_BYTES[own_dtype(config) or "bfloat16"], 2), precision.model_bytes)
    settings = config.inner("quantization_config")
    if not settings.fields:
        return weights.total * plain // 8, f"in {plain} bits"
    if not (formats := _formats(settings)):
        return weights.total * plain // 8, f"in {plain} bits, as their quantization is unknown"
    # Of several formats, the narrowest is for the experts, or else for the MLPs.
    experts = min(*formats, _METHOD_BITS["mxfp4"] if _has_fp4_experts(config) else plain)
    mixers = plain if _spares_attention(settings) else max(formats)
    others = mixers if weights.experts else experts
    bits = weights.embeddings * plain + weights.mixers * mixers + weights.experts * experts
    bits += (weights.dense - weights.mixers) * others
    return int(bits / 8), f"mostly in {experts:g} bits"


def _formats(settings: Config) -> set[float]:
    """Bits for each weight, with its share of the scales."""
    found = set()
    groups = settings.inner("config_groups")
    for name in groups.fields:
        if bits := (weights := groups.inner(name).inner("weights")).count("num_bits", 0):
            found.add(
                bits + _scale_bits(weights, 8 if weights.fields.get("type") == "float" else 16)
            )
    layers = settings.inner("quantized_layers")
    named = {
        str(it.fields.get("quant_algo")) for it in (settings, *map(layers.inner, layers.fields))
    }
    found = found or {_ALGORITHM_BITS[name] for name in named & _ALGORITHM_BITS.keys()}
    found |= {float(bits) for bits in (4, 8) if settings.flag(f"load_in_{bits}bit")}
    if bits := settings.count("bits", 0):
        found.add(bits + _scale_bits(settings, 16))
    method = _METHOD_BITS.get(str(settings.fields.get("quant_method")))
    return found | {method} if method else found


def _scale_bits(settings: Config, bits: int) -> float:
    # -1 stands for one scale in a row.
    group = 0 if settings.fields.get("group_size") == -1 else settings.count("group_size", 0)
    return bits / group if group else 0.0


def _has_fp4_experts(config: Config) -> bool:
    """DeepSeek V4 calls itself fp8 even so."""
    is_requantized = "config_groups" in config.table("quantization_config")
    return config.fields.get("expert_dtype") == "fp4" and not is_requantized


def _spares_attention(settings: Config) -> bool:
    if settings.fields.get("quant_method") == "mxfp4":
        return True
    spared = (str(name) for field in _EXCLUSIONS for name in settings.items(field) or [])
    return any(name.rstrip(".*").endswith("self_attn") for name in spared)
