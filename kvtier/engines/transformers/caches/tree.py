"""Walks and copies a cache of any class, as a tree of lists, dicts and plain objects."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

Path = tuple[Any, ...]
"""The indexes, keys and attribute names that lead from a cache to one of its values."""


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    children = _children(node)
    if children is None:
        yield path, node
        return
    for key, child in children:
        yield from leaves(child, (*path, key))


def leaf_at(node: Any, path: Path) -> Any:
    for key in path:
        node = node[key] if isinstance(node, dict | list | tuple) else getattr(node, key)
    return node


def rebuild(node: Any, values: Mapping[Path, Any], path: Path = ()) -> Any:
    """A copy with `values` in it. It shares no tensor with `node`."""
    if path in values:
        return values[path]
    children = _children(node)
    if children is None:
        return node.clone() if isinstance(node, torch.Tensor) else node
    built = {key: rebuild(child, values, (*path, key)) for key, child in children}
    if isinstance(node, list | tuple):
        return type(node)(built.values())
    result = copy.copy(node)
    (result if isinstance(node, dict) else vars(result)).update(built)
    return result


def _children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, dict):
        return node.items()
    if isinstance(node, list) or type(node) is tuple:
        return enumerate(node)
    if isinstance(node, torch.Tensor | PreTrainedConfig) or callable(node):
        return None
    return vars(node).items() if hasattr(node, "__dict__") else None
