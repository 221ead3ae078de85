"""The name under which an engine stores a model's KV, and `kvtier-admin invalidate` finds it."""

import os
from typing import Any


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
