"""What (K, V) tensors and paged pools are both reduced to on their way to a view."""

from collections.abc import Sequence
from typing import Any

from kvtier._native import Shape
from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import ModelSpec
from kvtier.memory.views.tensors import TensorInfo, is_tensor, shape_of, unstack


class ViewBuilder:
    def __init__(self, name: str, item: str = "layer") -> None:
        self.name = name
        self.item = item
        """What an error calls one of its parts."""
        self.rows: list[tuple[int, int, int, Shape]] = []
        """(layer, address, index of its block table, shape), in chunk order."""
        self.tensors: list[object] = []
        self.tables: list[list[int]] = []
        self.blocks = 0
        self.libraries: set[str] = set()
        self.gpu: int | None = None
        self.first_read_only: int | None = None

    def admit(self, form: TensorInfo) -> None:
        """Take note of the tensor whose rows come next."""
        if self.libraries and form.gpu != self.gpu:
            ours, theirs = ("cpu" if gpu is None else f"cuda:{gpu}" for gpu in (form.gpu, self.gpu))
            raise InvalidArgument(
                f"is on {ours}, but {self.item} 0 is on {theirs}; expected one device"
            )
        self.gpu = form.gpu
        self.libraries.add(form.library)
        if not form.writable and self.first_read_only is None:
            self.first_read_only = len(self.rows)

    def label(self, row: int) -> str:
        layer = self.rows[row][0]
        siblings = [at for at, other in enumerate(self.rows) if other[0] == layer]
        is_pair = len(siblings) == 2 and not self.tables and self.item == "layer"
        side = f" {'KV'[siblings.index(row)]}" if is_pair else ""
        return f"{self.name} {self.item} {layer}{side}"


def split_layers(kv: Any, spec: ModelSpec, name: str) -> Sequence[Any]:
    """One item per layer, from a sequence or from a tensor whose first axis is the layers."""
    if is_tensor(kv):
        shape = shape_of(kv, name)
        if shape[:1] != (spec.layers,):
            raise InvalidArgument(
                f"{name} is a tensor of shape {list(shape)}; expected its first axis to be "
                f"the {spec.layers} layers"
            )
        return unstack(kv)
    if not isinstance(kv, Sequence) or isinstance(kv, str | bytes):
        raise InvalidArgument(
            f"{name} is a {type(kv).__name__}; expected a sequence with one item per layer, "
            "such as a list of (K, V) pairs"
        )
    if len(kv) != spec.layers:
        raise InvalidArgument(f"{name} has {len(kv)} layers; expected {spec.layers}")
    return kv
