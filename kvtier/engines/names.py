"""What names a model's KV beside its weights, for the engines that use transformers' configs."""

import json
import os
import re
from typing import Any

import xxhash

# These say where a config came from and what will be done with it, and not what it computes.
_UNRELATED = re.compile(
    "_name_or_path|_commit_hash|architectures|auto_map|(torch_)?dtype|transformers_version"
    "|id2label|label2id|problem_type|task_specific_params|use_cache|return_dict|context_len"
    "|output_attentions|output_hidden_states|initializer_range|attention_dropout"
)


def model_name(given: str, config: Any) -> str:
    """The given name, unless it is a local path, which differs between copies of one model.

    The architecture then takes its place, as in `llama-32x4096`: layers by width. `config` is
    that of transformers. The digest of the weights is what keeps two such models apart.
    """
    if given and not os.path.isabs(given) and not os.path.exists(given):
        return given
    text = config.get_text_config(decoder=True)
    sizes = (getattr(text, field, 0) for field in ("num_hidden_layers", "hidden_size"))
    return f"{config.model_type}-{'x'.join(map(str, sizes))}"


def config_settings(config: Any) -> dict[str, Any]:
    """All of the config but what is known not to change KV."""
    settings = _related(config.to_dict())
    rope = settings.get("rope_parameters") or {}
    # Other kinds of rope derive their frequencies from it, and so may a model's own code.
    is_plain = rope.get("rope_type") in ("default", "linear", "llama3")
    if is_plain and not getattr(config, "auto_map", None):
        settings.pop("max_position_embeddings", None)
    return settings


def digest_settings(*settings: object) -> str:
    """The same in every process, whatever its hash seed."""
    text = json.dumps(
        settings,
        sort_keys=True,
        default=lambda item: sorted(item) if isinstance(item, set) else str(item),
    )
    return xxhash.xxh3_128_hexdigest(text.encode())


def _related(settings: dict[Any, Any]) -> dict[str, Any]:
    return {
        str(key): _related(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not _UNRELATED.fullmatch(str(key))
    }
