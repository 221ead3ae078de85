"""A tiny random model of any image-text-to-text architecture, and inputs as its processor has them.

Most real processors need torchvision, and make hundreds of tokens of an image.
"""

import dataclasses
import inspect
from typing import NamedTuple

import torch
from torch.nn.functional import pad
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.engines.transformers.architectures import randomise, shrink
from tests.engines.transformers.models import VOCABULARY

KINDS = list(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
PAD, START, END, BREAK = 0, 3, 4, 5
FIRST_SPECIAL, FIRST_WORD = 6, 24
_PATCH, _SIDE, _WIDTH = 4, 16, 64
_NAMES_BY_SIZE = {
    2: "depth layers resampler_depth num_global_layers resampler_n_heads",
    _PATCH: "patch_size mm_tokens_per_image resampler_n_latents num_query_tokens",
    # With few heads an indexer's scores tie, and the length of a step decides which key wins.
    _SIDE: "image_size num_position_embeddings num_patches index_n_heads indexer_n_heads",
    32: "mlp_dim projector_hidden_size projection_hidden_dim base_channels",
    _WIDTH: """out_hidden_size embed_dim text_hidden_size output_dim vision_output_dim
        projector_input_dim projector_output_dim adapter_out_dim vision_hidden_size
        encoder_hidden_size output_channels projection_dim projection_hidden_size""",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}


def _sections(*counts, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(counts)}
    return {"rope_parameters": rope | more}


_GEMMA_4 = {
    "use_bidirectional_attention": "vision",
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
# By the `model_type` of a config, or of a part of one.
_SETTINGS = {
    **dict.fromkeys(
        ["qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"],
        _sections(2, 3, 3),
    ),
    **dict.fromkeys(["glm4v_text", "glm_ocr_text", "cosmos3_edge_text"], _sections(2, 3, 3)),
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "chameleon": {
        "vocabulary_map": {"<image>": 6} | {f"IMGIMG{c}Z": 7 + n for n, c in enumerate("ABCD")}
    },
    "chameleon_vqgan": {"num_embeddings": 4, "resolution": _SIDE, "channel_multiplier": [1, 1, 1]},
    "cohere2_vision": {"alignment_intermediate_size": 32},
    "ernie4_5_vl_moe_text": _sections(3, 3, 2) | {"moe_intermediate_size": [8, 8]},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "gemma4_vision": {"pooling_kernel_size": 2, "num_key_value_heads": 4},
    "gemma4_unified_vision": {"pooling_kernel_size": 1, "mm_embed_dim": 8, "output_proj_dims": 8},
    "glm4v_moe_text": _sections(2, 1, 1),
    "granite4_vision": {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0], [-2, 1]],
        "spatial_target_layers": [0, 1, 2, 3],
    },
    "hunyuan_vl_text": _sections(2, 2, 2, 2) | {"head_dim": 16},
    "hy_v4_vl_text": _sections(2, 1, 1),
    "llama4_vision_model": {"intermediate_size": 4 * _WIDTH},
    "minicpmv4_6": {"image_token_id": 6, "video_token_id": 7, "insert_layer_id": 1},
    "minicpmv4_7": {"image_token_id": 6, "video_token_id": 7, "insert_layer_id": 1},
    "minimax_m3_vl_text": {"index_n_heads": 2},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 2 * _WIDTH},
    "molmo2_adapter": {"vision_feature_layer": [1, 2]},
    "muse_glimmer": {"out_hidden_size": 4 * _WIDTH},
    "muse_spark": {"out_hidden_size": 4 * _WIDTH},
    "muse_spark_audio": {"hidden_sizes": [8] * 4},
    "ovis2": {"visual_indicator_token_ids": [START, END, BREAK, 22, 23]},
    "ovis2_5": {"image_start_token_id": START, "image_end_token_id": END},
    "step3p5": {"sliding_window": 8},
    "vipllava": {"vision_feature_layer": [-2, -1]},
    "qwen2_5_omni_thinker": {"vision_start_token_id": START},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": START},
}


def build(kind):
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config(kind)).eval()
    model.generation_config.update(pad_token_id=PAD, eos_token_id=None, forced_eos_token_id=None)
    randomise(model)
    return model


def config(kind):
    # These have no vision tower by default.
    parts = {"vision_config": {}} if kind.startswith("gemma4") else {}
    return _shrink(AutoConfig.for_model(kind, **parts))


def _shrink(default):
    changed, special = {}, iter(range(FIRST_SPECIAL, FIRST_WORD))
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, PreTrainedConfig):
            changed[name] = _shrink(value)
        elif name == "image_patch_id" or (
            name.endswith(("_token_id", "_token_index")) and name[:3] not in ("pad", "bos", "eos")
        ):
            changed[name] = next(special)
        elif name in _SIZES and type(value) is int:
            changed[name] = _SIZES[name]
        elif name in ("image_size", "patch_size") and isinstance(value, list | tuple):
            changed[name] = [_SIZES[name]] * 2
        elif name == "image_grid_pinpoints":
            changed[name] = [[_SIDE, _SIDE], [_SIDE, 2 * _SIDE]]
        elif name in ("deepstack_visual_indexes", "fullatt_block_indexes"):
            changed[name] = [1]
    return shrink(default, changed | _SETTINGS.get(default.model_type, {}))


class Picture(NamedTuple):
    seed: int
    is_wide: bool = False
    is_video: bool = False


def words(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(FIRST_WORD, VOCABULARY, (count,), generator=generator).tolist()


class Processor:
    """A conversation is a list of token ids and `Picture`s."""

    def __init__(self, model):
        self._model, self._config = model, model.config
        self._takes = inspect.signature(model.forward).parameters
        self._vision = getattr(model.config, "vision_config", None)
        self._is_pixtral = getattr(self._vision, "model_type", "") == "pixtral"
        self._tokens = {}

    def __call__(self, *conversations):
        rows = [[one for part in row for one in self._ids(part)] for row in conversations]
        width = max(map(len, rows))
        ids = torch.tensor([[PAD] * (width - len(row)) + row for row in rows])
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
        inputs = {"input_ids": ids, "attention_mask": mask}
        types = (ids == self._token(False)).long()
        if getattr(self._config, "video_token_id", None) is not None:
            types += 2 * (ids == self._token(True))
        for name in ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"):
            if name in self._takes:
                inputs[name] = types * (self._config.model_type != "paligemma")
        for is_video in (False, True):
            found = [
                [part for part in row if isinstance(part, Picture) and part.is_video == is_video]
                for row in conversations
            ]
            if any(found):
                inputs |= self._join(found)
        if "aspect_ratio_ids" in inputs:
            images = torch.arange(inputs["aspect_ratio_ids"].shape[1])
            is_seen = types.cumsum(1)[..., None] > images
            inputs["cross_attention_mask"] = (
                is_seen[..., None] * inputs["aspect_ratio_mask"][:, None]
            )
        return inputs

    def _token(self, is_video):
        return self._config.video_token_id if is_video else self._config.image_token_id

    def _ids(self, part):
        if not isinstance(part, Picture):
            return [part]
        if "cross_attention_mask" in self._takes:
            return [self._token(False)]
        token, count = self._token(part.is_video), self.count(part)
        if self._is_pixtral:
            return ([token] * (count // 2) + [BREAK]) * 2
        if part.is_video and self._config.model_type.startswith(("qwen3", "qwen4")):
            return [START, *[token] * (count // 2), END] * 2
        return [START, *[token] * count, END]

    @torch.no_grad()
    def count(self, picture):
        """How many placeholders it fills."""
        picture = picture._replace(seed=0)
        if picture not in self._tokens:
            name = "get_video_features" if picture.is_video else "get_image_features"
            encode = getattr(self._model.base_model, name, None) or getattr(self._model, name)
            inputs = self._join([[picture]])
            if "vision_feature_select_strategy" in inspect.signature(encode).parameters:
                inputs["vision_feature_select_strategy"] = getattr(
                    self._config, "vision_feature_select_strategy", "default"
                )
            self._tokens[picture] = self.count_features(encode(**inputs, return_dict=True))
        return self._tokens[picture]

    def count_features(self, output):
        features = (
            output.last_hidden_state if output.pooler_output is None else output.pooler_output
        )
        if features is None:
            # Granite's features all go to later layers.
            features = output.deepstack_features[0][1]
        return sum(part.numel() // part.shape[-1] for part in features)

    def _join(self, rows):
        """Each picture's tensors are padded with zeros to the largest."""
        each = [self._tensors(picture) for row in rows for picture in row]
        joined = {}
        for name in each[0]:
            parts = [tensors[name] for tensors in each]
            sizes = [max(size) for size in zip(*(part.shape[1:] for part in parts), strict=True)]
            joined[name] = torch.cat([_padded(part, sizes) for part in parts])
        if "target_sizes" in joined:
            joined["pixel_values"] = torch.cat([one["pixel_values"] for one in each], dim=-1)
        has_rows = joined.keys() & {"pixel_attention_mask", "aspect_ratio_ids"}
        if has_rows and "spatial_shapes" not in joined:
            counts = [len(row) for row in rows]
            for name, flat in joined.items():
                joined[name] = torch.nn.utils.rnn.pad_sequence(flat.split(counts), batch_first=True)
        return joined

    def _tensors(self, picture):
        generator = torch.Generator().manual_seed(picture.seed)

        def pixels(*shape):
            return torch.randn(shape, generator=generator)

        takes, vision = self._takes, self._vision
        height, width = 4, 8 if picture.is_wide else 4
        if "image_grid_thw" in takes:
            frames = 2 if picture.is_video else 1
            depth = getattr(vision, "temporal_patch_size", 1)
            if self._config.model_type.startswith("inkling2"):
                grid = torch.tensor([[1, 2, width // 2]])
                return {"pixel_values": pixels(width, 8, 8, 3), "image_grid_thw": grid}
            shape = _PATCH_SHAPES.get(self._config.model_type, [3 * depth * _PATCH**2])
            patches = pixels(frames * height * width, *shape)
            grid = torch.tensor([[frames, height, width]])
            if picture.is_video:
                return {"pixel_values_videos": patches, "video_grid_thw": grid}
            merges = (
                {"image_merge_sizes": torch.tensor([2])} if "image_merge_sizes" in takes else {}
            )
            return {"pixel_values": patches, "image_grid_thw": grid} | merges
        if picture.is_video:
            return {"pixel_values_videos": pixels(1, 2, 3, _SIDE, _SIDE)}
        patches = _padded(pixels(1, height * width, 3 * _PATCH**2), [64, 3 * _PATCH**2])
        if "spatial_shapes" in takes:
            return {
                "pixel_values": patches,
                "pixel_attention_mask": (torch.arange(64) < height * width).int()[None],
                "spatial_shapes": torch.tensor([[height, width]]),
            }
        if "image_position_ids" in takes:
            places = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
            places = _padded(places[None] + 1, [64, 2]) - 1
            return {"pixel_values": patches, "image_position_ids": places}
        if "image_token_pooling" in takes:
            return {
                "pixel_values": pixels(1, 16, 3 * _PATCH**2),
                "image_token_pooling": torch.arange(16).view(4, 4),
                "image_grids": torch.tensor([[1, 2, 1, 2]]),
                "image_num_crops": torch.tensor([1]),
            }
        if "target_sizes" in takes:
            return {
                "pixel_values": pixels(1, 3, _PATCH, _PATCH * 8 * 2 * width),
                "target_sizes": torch.tensor([[8, 2 * width]]),
            }
        if "aspect_ratio_ids" in takes:
            return {
                "pixel_values": pixels(1, 4, 3, _SIDE, _SIDE),
                "aspect_ratio_ids": torch.tensor([1]),
                "aspect_ratio_mask": torch.tensor([[1, 0, 0, 0]]),
            }
        if "image_patches" in takes:
            return {"pixel_values": pixels(1, 4, 3 * _PATCH**2)}
        size = torch.tensor([[_SIDE, width * _PATCH]])
        if self._is_pixtral:
            return {"pixel_values": pixels(1, 3, *size[0].tolist()), "image_sizes": size}
        if getattr(self._config, "image_grid_pinpoints", None):
            tiles = 3 if picture.is_wide else 2
            return {"pixel_values": pixels(1, tiles, 3, _SIDE, _SIDE), "image_sizes": size}
        square = {"pixel_values": pixels(1, 3, _SIDE, _SIDE)}
        if "pixel_attention_mask" in takes:
            sides = () if self._config.model_type == "granite_docling" else (_SIDE, _SIDE)
            square["pixel_attention_mask"] = torch.ones(1, *sides, dtype=torch.bool)
        return square


_PATCH_SHAPES = {
    "kimi_k25": [3, _PATCH, _PATCH],
    "muse_glimmer": [2 * 3 * _PATCH**2],
    "muse_spark": [2 * 3 * _PATCH**2],
    "paddleocr_vl": [3, _PATCH, _PATCH],
}


def _padded(tensor, sizes):
    lacking = [size - has for size, has in zip(sizes, tensor.shape[1:], strict=True)]
    return pad(tensor, [side for count in reversed(lacking) for side in (0, count)])
