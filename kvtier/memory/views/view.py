"""A view is a worker's KV, checked against its spec and ready to be copied."""

from dataclasses import dataclass, replace

from kvtier._native import Layout
from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import ModelSpec, is_paged, is_state
from kvtier.memory.gpu.device import Device, DeviceEvent, Stream
from kvtier.memory.gpu.devices import device_at
from kvtier.memory.views.builder import ViewBuilder
from kvtier.memory.views.dense import describe_dense
from kvtier.memory.views.paged import Paged, describe_paged
from kvtier.memory.views.snapshot import Snapshot, describe_snapshot


@dataclass(frozen=True, slots=True)
class View:
    tokens: int
    """How many tokens it holds, or has room for. Always whole blocks. A snapshot counts as 1."""
    device: Device | None
    """None for host memory."""
    writable: bool
    layout: Layout
    tensors: list[object]
    """Keeps alive the memory that `layout` points into."""
    libraries: set[str]
    ready: tuple[DeviceEvent, ...] = ()
    """The compute that a copy waits for: a save reads what it wrote, and a restore overwrites
    what it read."""

    def compute_streams(self) -> list[Stream]:
        """Where the calling thread now queues work on these tensors."""
        device = self.device
        return [device.compute_stream(library) for library in self.libraries] if device else []

    def refreshed(self) -> "View":
        """The same view, ordered after all that the calling thread has computed by now."""
        if self.device is None:
            return self
        return replace(self, ready=tuple(stream.record() for stream in self.compute_streams()))


def view_of(kv: object, spec: ModelSpec, *, name: str, writable: bool) -> View:
    """Check `kv`, which errors call `name`. Call it on the thread that computes with `kv`."""
    builder = _describe(kv, spec, name, writable)
    layout = Layout(builder.rows, builder.tables, builder.blocks, spec.block_tokens)
    if writable:
        _check_destination(builder, layout)
    device = None if builder.gpu is None else device_at(builder.gpu)
    tokens = builder.blocks * spec.block_tokens
    view = View(tokens, device, writable, layout, builder.tensors, builder.libraries)
    is_idle = kv.idle if isinstance(kv, Snapshot) else isinstance(kv, Paged) and kv._is_idle
    return view if is_idle else view.refreshed()


def _describe(kv: object, spec: ModelSpec, name: str, writable: bool) -> ViewBuilder:
    if isinstance(kv, Snapshot):
        return describe_snapshot(kv, spec, name)
    if is_state(spec):
        raise InvalidArgument(f"{name} must be None, since the spec has no attention layers")
    if isinstance(kv, Paged) != is_paged(spec):
        raise InvalidArgument(
            f"{name} is not a kvtier.Paged, but the spec is for one: it sets layout, "
            "block_tokens or block_bytes"
            if is_paged(spec)
            else f"{name} is a kvtier.Paged; expected (K, V) tensors, or a spec that sets "
            "block_tokens and layout"
        )
    if isinstance(kv, Paged):
        return describe_paged(kv, spec, name, writable)
    return describe_dense(kv, spec, name)


def _check_destination(builder: ViewBuilder, layout: Layout) -> None:
    if builder.first_read_only is not None:
        raise InvalidArgument(
            f"{builder.label(builder.first_read_only)} is read-only; expected writable memory"
        )
    if overlap := layout.find_overlap():
        first, second = map(builder.label, overlap)
        fault = (
            "overlaps itself, as a broadcast or expanded tensor does"
            if first == second
            else f"shares memory with {second}"
        )
        raise InvalidArgument(f"{first} {fault}; expected each element to have its own memory")
