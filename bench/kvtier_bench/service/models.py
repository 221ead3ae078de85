"""The model that the service runs."""

import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file

from kvtier_bench.peers.engines import MODEL

TINY = "tiny"
_TOKENIZER_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]

# ChatML as SmolLM2 knows it. Its own template leaves tools and their calls out of the prompt.
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nYou may call these tools:"
    "{% for tool in tools %}\n{{ tool.function | tojson }}{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def model_folder(model: str, scratch: Path) -> Path:
    """`model` is `tiny`, a folder, or a name on the Hugging Face hub."""
    if model == TINY:
        return make_tiny(scratch / TINY)
    if Path(model).is_dir():
        return Path(model).absolute()
    return Path(
        snapshot_download(
            model, allow_patterns=["*.json", "*.jinja", "*.safetensors"], ignore_patterns="*/*"
        )
    )


def make_tiny(folder: Path, layers: int = 4, width: int = 128) -> Path:
    """A random Llama with SmolLM2's tokenizer. A token's KV is `4 * layers * width` bytes."""
    source = Path(snapshot_download(MODEL, allow_patterns=_TOKENIZER_FILES))
    folder.mkdir(parents=True)
    for name in _TOKENIZER_FILES:
        shutil.copyfile(source / name, folder / name)
    config = json.loads((source / "config.json").read_text())
    config |= {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config |= {"num_attention_heads": width // 32, "num_key_value_heads": width // 64}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    for layer in range(layers):
        own = {
            **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (width, width)),
            **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (width // 2, width)),
            **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (2 * width, width)),
            **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,)),
            "mlp.down_proj": (width, 2 * width),
        }
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    random = np.random.default_rng(0)
    # Large weights, so that the output depends on every token's KV.
    weights = {
        f"model.{name}.weight": np.ones(shape) if len(shape) == 1 else random.normal(0, 0.1, shape)
        for name, shape in shapes.items()
    }
    save_file(
        {name: it.astype("float32") for name, it in weights.items()}, folder / "model.safetensors"
    )
    return folder
