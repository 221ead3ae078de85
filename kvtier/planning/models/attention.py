"""The KV and the weights of an attention layer."""

from kvtier.planning.models import layout
from kvtier.planning.models.architecture import Heads, Layer, Mixer, State
from kvtier.planning.models.config import Config
from kvtier.planning.models.layout import Block
from kvtier.planning.models.precision import Precision

_WINDOWS = dict.fromkeys((layout.SLIDING, layout.HYBRID_SLIDING), "sliding_window")
_WINDOWS |= {layout.CHUNKED: "attention_chunk_size"}
_RATES = {layout.COMPRESSED: 4, layout.HEAVILY_COMPRESSED: 128}
# Their queries come with a gate of the same size.
_GATED = {"afmoe", "qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"}
_GATED |= {"inkling2", "lara_mini", "muse_glimmer"}
# For each token whose indexer's key waits to be pooled: the key, and scores for it.
_WAITING_VECTORS = {"glm5_next": 2, "qwen4": 3, "qwen4_moe": 3}
_SCALED_ELEMENTS = 128
"""So many 8-bit elements of DeepSeek's formats share a scale in float32."""


def attention(block: Block, precision: Precision) -> Mixer:
    config = block.config
    if config.kind == "deepseek_v4":
        return _compressed(block, precision)
    if block.kind in _RATES:
        raise ValueError(f"the planner does not know the KV of its {block.kind} layers")
    window = config.count(_WINDOWS[block.kind]) if block.kind in _WINDOWS else None
    is_sparse = block.kind == layout.INDEXED
    if config.count("kv_lora_rank", 0):
        mixer = _latent(config, window, is_sparse, precision)
    else:
        mixer = _grouped(config, window, precision)
    if is_sparse:
        mixer = _with_indexer(mixer, block, precision)
    return mixer._replace(layers=()) if shares_kv(block) else mixer


def shares_kv(block: Block) -> bool:
    """The last layers of some models read the KV of earlier ones."""
    shared = block.config.count("num_kv_shared_layers", 0)
    return shared > 0 and block.at >= block.config.layers - shared


def grouped_layer(
    kv_heads: int, sizes: tuple[int, int], width: float, element_bytes: int, window: int | None
) -> Layer:
    """`sizes` are those of a head's key and value."""
    keys, values = sizes
    shape = f"{kv_heads} KV head{'s' * (kv_heads > 1)} of {keys}"
    shape += f" (V: {values})" * (keys != values)
    return Layer(shape, Heads(kv_heads, (keys + values) * element_bytes), width, window)


def _grouped(config: Config, window: int | None, precision: Precision) -> Mixer:
    heads, width = config.count("num_attention_heads"), config.width
    # Zamba's attention reads the embeddings beside the hidden state.
    inputs = 2 * width if config.kind == "zamba2" else width
    keys = max(inputs // heads, 1) if config.kind == "zamba2" else config.head_dim
    values = config.count("v_head_dim", keys)
    work = heads * (keys + values) / 2
    layer = grouped_layer(config.kv_heads, (keys, values), work, precision.kv_bytes, window)
    projections = Heads(config.kv_heads, inputs * (keys + values))
    queries = heads * keys * (2 if config.kind in _GATED else 1)
    parameters = inputs * queries + width * heads * values + int(projections.on(1))
    return Mixer(parameters, (layer,), (), (projections,))


def _latent(config: Config, window: int | None, is_sparse: bool, precision: Precision) -> Mixer:
    heads, width = config.count("num_attention_heads"), config.width
    latent, rope = config.count("kv_lora_rank"), config.count("qk_rope_head_dim", 0)
    plain = config.count("qk_nope_head_dim")
    values = config.count("v_head_dim", max(width // heads, 1))
    work = heads * (rope + plain + values) / 2
    if config.kind == "minicpm3":
        # vLLM expands this model's latent, and pads V to the size of K.
        layer = grouped_layer(heads, (rope + plain,) * 2, work, precision.kv_bytes, window)
    else:
        size_bytes = (latent + rope) * precision.kv_bytes
        if is_sparse and precision.kv_bytes == 1:
            # FlashMLA keeps the rotary part in 16 bits.
            size_bytes = _scaled_bytes(latent) + 2 * rope
        shape = f"a latent of {latent + rope}"
        layer = Layer(shape, Heads(1, size_bytes), work, window, is_latent=True)
    rank = config.count("q_lora_rank", 0)
    down = width * (rank + latent + rope)
    up = heads * ((rank or width) * (rope + plain) + latent * (plain + values))
    out = heads * values * width * (1 + config.flag("mla_use_output_gate"))
    return Mixer(down + up + out, (layer,), (), (Heads(1, down),))


def _with_indexer(mixer: Mixer, block: Block, precision: Precision) -> Mixer:
    config, (layer,) = block.config, mixer.layers
    sparse = config.inner("sparse_attention_config")
    size = config.count("index_head_dim", sparse.count("sparse_index_dim", 0) or None)
    heads = config.count("index_n_heads", sparse.count("sparse_num_index_heads", 1))
    blocks = config.count("index_topk_blocks", sparse.count("sparse_topk_blocks", 0))
    block_tokens = config.count("index_block_size", sparse.count("sparse_block_size", 0))
    layer = layer._replace(read_tokens=config.count("index_topk", blocks * block_tokens or None))
    if _shares_indexer(block):
        return mixer._replace(layers=(layer,))
    pooled = config.count("index_kpool", config.count("indexer_compress_ratio", 1))
    # Beside a latent they are always in 8 bits, and otherwise never.
    key_bytes = _scaled_bytes(size) if layer.is_latent else size * precision.model_bytes
    keys = _indexer_keys(size, heads, key_bytes, pooled)
    states: tuple[State, ...] = ()
    if pooled > 1:
        elements = size * _WAITING_VECTORS.get(config.kind, 1)
        # vLLM keeps a token's three rotary positions with its key, in 64 bits each.
        has_axes = config.kind == "qwen4_exp" and "mrope_section" in config.table("rope_parameters")
        states = (_waiting(pooled, 2 * elements + 24 * has_axes),)
    own = config.count("q_lora_rank", config.width) * heads * size + config.width * (size + heads)
    return Mixer(mixer.parameters + own, (layer, keys), states, (*mixer.unsplit, Heads(1, own)))


def _shares_indexer(block: Block) -> bool:
    """Some layers take the choice of tokens from an earlier one."""
    config, at = block.config, block.at
    if at >= config.layers:
        return False
    if listed := config.items("indexer_types") or config.fields.get("index_topk_pattern"):
        if not isinstance(listed, str | list) or len(listed) < config.layers:
            raise ValueError("indexer_types or index_topk_pattern must name every layer")
        return listed[at] in ("shared", "S")
    first = 2 if config.fields.get("index_skip_topk_offset") is None else 0
    first = config.count("index_skip_topk_offset", first)
    return max(at - first + 1, 0) % config.count("index_topk_freq", 1) > 0


def _compressed(block: Block, precision: Precision) -> Mixer:
    """DeepSeek V4 attends to a window, and to one entry for each few tokens before that."""
    config, width = block.config, block.config.width
    heads, size = config.count("num_attention_heads"), config.count("head_dim")
    rope, rank = config.count("qk_rope_head_dim", 64), config.count("q_lora_rank")
    # vLLM's format is in 8 bits, but for the rotary part, with a byte of scale for each 64.
    entry_bytes = size + rope + size // 64 if precision.kv_bytes == 1 else size * precision.kv_bytes
    window = config.count("sliding_window")
    recent = Layer(f"a latent of {size}", Heads(1, entry_bytes), heads * size, window, None, True)
    layers, states, unsplit = [recent], [], width * (rank + size)
    if block.kind in _RATES:
        rate = config.inner("compress_rates").count(block.kind, _RATES[block.kind])
        is_indexed = block.kind == layout.COMPRESSED
        read = config.count("index_topk") * rate if is_indexed else None
        shape = f"a latent of {size} for each {rate} tokens"
        work = heads * size / rate
        layers.append(Layer(shape, Heads(1, entry_bytes / rate), work, None, read, True))
        # Where there is an indexer, an entry is made from the tokens of the one before it too.
        span, elements = (2, size + config.count("index_head_dim")) if is_indexed else (1, size)
        states.append(_waiting(span * rate, 2 * span * elements * 4))
        unsplit += width * 2 * span * elements
        if is_indexed:
            key, index_heads = config.count("index_head_dim"), config.count("index_n_heads")
            layers.append(_indexer_keys(key, index_heads, _scaled_bytes(key), rate))
            unsplit += index_heads * (rank * key + width)
    out = config.count("o_lora_rank") * (heads * size + config.count("o_groups") * width)
    parameters = unsplit + rank * heads * size + out
    return Mixer(parameters, tuple(layers), tuple(states), (Heads(1, unsplit),))


def _indexer_keys(size: int, heads: int, key_bytes: int, tokens: int) -> Layer:
    shape = f"an indexer's key of {size}" + f" for each {tokens} tokens" * (tokens > 1)
    return Layer(shape, Heads(1, key_bytes / tokens), heads * size / 2 / tokens, is_latent=True)


def _waiting(tokens: int, token_bytes: int) -> State:
    shape = f"{tokens} tokens that wait to be compressed"
    return State(shape, (Heads(1, tokens * token_bytes),), is_recurrent=False)


def _scaled_bytes(elements: int) -> int:
    return elements + elements // _SCALED_ELEMENTS * 4
