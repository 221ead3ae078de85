"""A Hugging Face config.json: its fields under one name each, with the defaults that it omits."""

import copy
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvtier.core.errors import InvalidArgument
from kvtier.planning.inputs.text import numbered_lines
from kvtier.planning.models.families import DEFAULTS, family

_MAX_CHARACTERS = 2**24
_MAX_COUNT = 2**31
_MAX_LAYERS = 4096
_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_INHERITED = ("model_type", "dtype", "torch_dtype", "quantization_config", "architectures")
_ALIASES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads"),
    "num_key_value_heads": (
        "kv_n_heads",
        "multi_query_group_num",
        "n_head_kv",
        "num_attention_groups",
    ),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "intermediate_size": ("ffn_hidden_size", "ffn_dim", "n_inner", "block_ff_dim", "dff"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions", "max_seq_len", "model_max_length"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
    "num_shared_experts": ("n_shared_experts", "moe_num_shared_experts", "num_shared_expert"),
    "shared_expert_intermediate_size": (
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_experts_intermediate_size",
        "share_expert_dim",
    ),
    "moe_intermediate_size": ("expert_ffn_hidden_size",),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "dense_intermediate_size": (
        "intermediate_size_mlp",
        "first_dense_intermediate_size",
        "prefix_dense_intermediate_size",
    ),
    "tie_word_embeddings": ("tie_embedding",),
    "layer_types": ("layers_block_type",),
    "sliding_window": ("sliding_window_size",),
    "index_head_dim": ("indexer_head_dim",),
    "index_n_heads": ("indexer_n_heads",),
    "index_topk": ("indexer_budget",),
    "mamba_n_heads": ("mamba_num_heads", "n_mamba_heads"),
    "mamba_d_head": ("mamba_head_dim", "mamba_headdim"),
    "mamba_d_state": ("ssm_state_size", "state_size"),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_n_groups": ("mamba_ngroups", "n_groups"),
    "mamba_expand": ("expand",),
    "mamba_dt_rank": ("time_step_rank",),
    "num_nextn_predict_layers": ("mtp_num_hidden_layers", "num_mtp_modules", "num_mtp_layers"),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index"),
    "sliding_window_pattern": ("_sliding_window_pattern", "global_attn_every_n_layers"),
    "dtype": ("torch_dtype",),
}


class Config:
    """Of the language model. Errors are `ValueError`s that name the field."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        own = dict(fields)
        while nest := next((key for key in _NESTS if isinstance(own.get(key), dict)), None):
            outer, own = own, dict(own[nest])
            own |= {key: outer[key] for key in _INHERITED if key in outer and not own.get(key)}
        for key in ("attn_config", "ffn_config"):
            own = own[key] | own if isinstance(own.get(key), dict) else own
        self.kind = family(own.get("model_type"), own.get("architectures"))
        for name, aliases in _ALIASES.items():
            for alias in aliases:
                if own.get(name) is None and own.get(alias) is not None:
                    own[name] = own[alias]
        self.fields: dict[str, Any] = DEFAULTS.get(self.kind, {}) | own

    def changed(self, fields: Mapping[str, Any]) -> "Config":
        config = copy.copy(self)
        config.fields = self.fields | dict(fields)
        return config

    def count(self, name: str, default: int | None = None) -> int:
        """A field that is absent, null or 0 gives `default`, and without one is an error."""
        value = self.fields.get(name)
        if number := _whole(name, value):
            return number
        if default is None:
            others = f" (or {', '.join(_ALIASES[name])})" if name in _ALIASES else ""
            raise ValueError(f"{name} is {'missing' + others if value is None else 0}")
        return default

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.fields.get(name)
        if (text := str(value).lower()) not in ("none", "true", "false", "1", "0"):
            raise ValueError(f"{name} must be true or false, not {value!r:.60}")
        return default if value is None else text in ("true", "1")

    def items(self, name: str) -> list[Any] | None:
        value = self.fields.get(name)
        if value is not None and not isinstance(value, list):
            raise ValueError(f"{name} must be a list, not {value!r:.60}")
        return value

    def table(self, name: str) -> dict[str, Any]:
        value = self.fields.get(name) or {}
        if not isinstance(value, dict):
            raise ValueError(f"{name} must be an object, not {value!r:.60}")
        return value

    def counts(self, name: str) -> list[int] | None:
        values = self.items(name)
        return None if values is None else [_whole(name, value) for value in values]

    def inner(self, name: str) -> "Config":
        """An object among the fields, whose own are taken by their names as they are."""
        config = Config({})
        config.fields = self.table(name)
        return config

    @property
    def layers(self) -> int:
        listed = len(self.items("layer_types") or []) or None
        if (layers := self.count("num_hidden_layers", listed)) > _MAX_LAYERS:
            raise ValueError(f"num_hidden_layers is {layers:,}, more than any model has")
        return layers

    @property
    def width(self) -> int:
        return self.count("hidden_size")

    @property
    def head_dim(self) -> int:
        return self.count("head_dim", 0) or max(self.width // self.count("num_attention_heads"), 1)

    @property
    def kv_heads(self) -> int:
        if self.flag("new_decoder_architecture"):
            return self.count("num_kv_heads", self.count("num_attention_heads"))
        if self.flag("multi_query"):
            return 1
        return self.count("num_key_value_heads", self.count("num_attention_heads"))


def _whole(name: str, value: Any) -> int:
    try:
        number = float(0 if value is None else value)
    except (OverflowError, TypeError, ValueError):
        number = -1.0
    if value is True or not (0 <= number < _MAX_COUNT and number.is_integer()):
        raise ValueError(f"{name} must be a whole number, not {value!r:.60}")
    return int(number)


def read_config(path: Path) -> Config:
    gathered = io.StringIO()
    for _, line in numbered_lines(path):
        gathered.write(line)
        if gathered.tell() > _MAX_CHARACTERS:
            raise InvalidArgument(f"{path} is too large to be a model's config.json")
    if not (text := gathered.getvalue()).strip():
        raise InvalidArgument(f"{path} is empty")
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidArgument(
            f"{path}, line {error.lineno}: not JSON ({error.msg}, column {error.colno}); "
            "a config.json has no comments, single quotes or trailing commas"
        ) from None
    except (RecursionError, ValueError):
        raise InvalidArgument(f"{path} is not a model's config.json") from None
    if not isinstance(fields, dict):
        raise InvalidArgument(f"{path} must hold one JSON object, as a model's config.json does")
    return Config(fields)
