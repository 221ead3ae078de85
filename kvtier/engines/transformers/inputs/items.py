"""Splits a processor's tensors into items that the encoder takes one by one.

An item is an image, a tile of one, a video or a clip of audio.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

INPUTS = {
    "image": (
        "pixel_values",
        "pixel_values_images",
        "pixel_values_local",
        "high_res_pixel_values",
        "pixel_attention_mask",
        "pixel_mask",
        "batch_num_images",
        "image_grid_hw",
        "image_grid_thw",
        "image_grids",
        "image_merge_sizes",
        "image_num_crops",
        "image_patches",
        "image_position_ids",
        "image_sizes",
        "image_token_pooling",
        "num_local_patches",
        "patches_grid",
        "spatial_shapes",
        "target_sizes",
    ),
    "video": (
        "pixel_values_videos",
        "image_sizes_videos",
        "num_frames_per_video",
        "second_per_grid_ts",
        "target_sizes_videos",
        "video_compression_mask",
        "video_grid_thw",
        "video_grids",
        "video_merge_sizes",
        "video_position_ids",
        "video_second_per_grid",
        "video_token_pooling",
    ),
    "audio": (
        "input_features",
        "input_values",
        "audio_feature_lengths",
        "audio_input_ids",
        "audio_input_ids_mask",
        "chunk_sample_lengths",
        "feature_attention_mask",
        "input_features_mask",
        "input_values_mask",
        "padding_mask",
    ),
}
"""The inputs of each modality that reach the model through its placeholder tokens alone."""

# These have a row for each item, whose product is the item's number of rows in the others named.
_ROW_COUNTS = {
    "image_grid_thw": ("pixel_values",),
    "image_grid_hw": ("pixel_values",),
    "num_local_patches": ("pixel_values_local",),
    "video_grid_thw": ("pixel_values_videos",),
    "num_frames_per_video": ("pixel_values_videos", "video_position_ids"),
}
# An item's tokens are in proportion to the product of its row in one of these.
_AREAS = (
    "image_grid_thw",
    "image_grid_hw",
    "image_sizes",
    "spatial_shapes",
    "video_grid_thw",
    "num_frames_per_video",
)
# With one of these, pixels are padded with zeros to the largest item of the call.
_EXTENTS = ("image_sizes", "pixel_attention_mask")


@dataclass(frozen=True)
class Items:
    """Those of one modality, in the order of their placeholders, row after row."""

    tensors: Mapping[str, Any]
    offsets: Mapping[str, list[int]]
    """Where each item starts in each tensor, and where the last one ends."""
    tokens: list[int]
    """How many placeholders each item fills."""
    is_nested: bool = False
    """Whether the model takes [rows, items, ...], and not [items, ...]."""

    def select(self, first: int, last: int) -> dict[str, Any]:
        """The model's inputs for the items `first..last` of one row."""
        parts = {
            name: tensor[self.offsets[name][first] : self.offsets[name][last]]
            for name, tensor in self.tensors.items()
        }
        return {name: part[None] for name, part in parts.items()} if self.is_nested else parts

    def content(self, index: int) -> Iterator[tuple[str, Any]]:
        """What decides one item's embedding, whichever others it came with."""
        is_padded = any(name in self.tensors for name in _EXTENTS)
        for name, part in sorted(self.select(index, index + 1).items()):
            is_pixels = name.startswith("pixel_") and isinstance(part, torch.Tensor)
            yield name, _unpadded(part) if is_padded and is_pixels else part


def split_items(tensors: Mapping[str, Any], runs: list[int], *, is_nested: bool) -> Items:
    """`runs` are the lengths of the runs of placeholders.

    Where the tensors or the placeholders can't be divided, all of them are one item.
    """
    flat = _without_blanks(tensors) if is_nested else tensors
    if offsets := _offsets(flat):
        count = len(next(iter(offsets.values()))) - 1
        if tokens := runs if len(runs) == count else _shares(flat, count, sum(runs)):
            return Items(flat, offsets, tokens, is_nested)
    return Items(tensors, {name: [0, len(value)] for name, value in tensors.items()}, [sum(runs)])


def _without_blanks(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Rows with fewer images are filled up with images of zeros, which the model drops."""
    real = tensors["pixel_values"].flatten(2).any(dim=2)
    return {name: tensor[real.to(tensor.device)] for name, tensor in tensors.items()}


def _offsets(tensors: Mapping[str, Any]) -> dict[str, list[int]] | None:
    sizes = {name: [1] * len(value) for name, value in tensors.items()}
    for source in _ROW_COUNTS.keys() & tensors.keys():
        for name in tensors.keys() & _ROW_COUNTS[source]:
            sizes[name] = _products(tensors[source])
    if len({len(each) for each in sizes.values()}) != 1:
        return None
    if any(sum(each) != len(tensors[name]) for name, each in sizes.items()):
        return None
    return {name: [0, *accumulate(each)] for name, each in sizes.items()}


def _shares(tensors: Mapping[str, Any], count: int, tokens: int) -> list[int] | None:
    """For items that touch each other, or that have other tokens between their placeholders."""
    area = next((name for name in _AREAS if name in tensors), None)
    if area is None and len(tensors) > 1:
        return None
    weights = _products(tensors[area]) if area else [1] * count
    total = sum(weights)
    if min(weights, default=0) < 1 or any(weight * tokens % total for weight in weights):
        return None
    return [weight * tokens // total for weight in weights]


def _products(rows: Any) -> list[int]:
    return [int(torch.as_tensor(row).prod()) for row in rows]


def _unpadded(pixels: torch.Tensor) -> torch.Tensor:
    filled = pixels != 0
    for dim in range(pixels.ndim):
        used = filled.any(dim=tuple(d for d in range(pixels.ndim) if d != dim)).nonzero()
        pixels = pixels.narrow(dim, 0, int(used.max()) + 1 if len(used) else 0)
    return pixels
