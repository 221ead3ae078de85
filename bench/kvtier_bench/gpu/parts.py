"""What every part is given, what it yields, and the steps that they share."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvtier import ModelSpec
from kvtier.core.chunks import Run
from kvtier.memory.gpu.pinning import pinnings
from kvtier_bench.daemon import Daemon
from kvtier_bench.errors import require
from kvtier_bench.geometries import LLAMA_8B
from kvtier_bench.stats import Series
from kvtier_bench.targets import Row

# One connection may lease a quarter of the host tier.
POOL_CONTEXTS = 4
WARM_UPS = 2
_WAIT_SECONDS = 30.0


@dataclass(frozen=True)
class Sizes:
    """The defaults are the sizes for which the targets are set."""

    spec: ModelSpec = LLAMA_8B
    tokens: int = 8192
    matrix_side: int = 8192
    products_per_step: int = 8
    steps: int = 20
    first_tokens: int = 2048
    large_arena_bytes: int = 32 * 2**30
    context_tokens: int = 16_384
    new_tokens: int = 64
    model: dict[str, int] = field(
        default_factory=lambda: {
            "vocab_size": 128_256,
            "hidden_size": 4096,
            "intermediate_size": 14_336,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
        }
    )
    """A `LlamaConfig`, by default of Llama-3.1-8B's shape."""


@dataclass(frozen=True)
class Setup:
    sizes: Sizes
    repeats: int
    folder: Path
    device: str

    def wait_for_device(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def pairs(self, ours: Callable[[], float], baseline: Callable[[], float]) -> Series:
        series = Series()
        for number in range(WARM_UPS + self.repeats):
            pair = ours(), baseline()
            if number >= WARM_UPS:
                series.add(*pair)
        return series


class Fact(NamedTuple):
    """A figure that has no target, and helps to explain one that has."""

    what: str
    value: str


class Profile(NamedTuple):
    """Work to be profiled, if the caller wants to, before the part goes on."""

    name: str
    work: Callable[[], object]


Findings = Iterator[Row | Fact | Profile]


def row_json(part: str, row: Row) -> dict[str, Any]:
    return {"name": part, "met": row.is_met} | asdict(row)


def speed(size_bytes: int, seconds: float) -> str:
    return f"{size_bytes / 1e9 / seconds:.1f} GB/s"


def wait_for(condition: Callable[[], bool], failure: str) -> None:
    end = time.monotonic() + _WAIT_SECONDS
    while not condition():
        require(time.monotonic() < end, failure)
        time.sleep(0.01)


def pin_host_tier() -> None:
    """Skip to the state of a worker that has served for a while."""
    for pinning in pinnings():
        pinning.pin_now([Run(0, pinning.size_bytes)])


def is_pinned() -> bool:
    return all(pinning.is_settled for pinning in pinnings())


def wait_for_pinning() -> None:
    wait_for(is_pinned, "pinning did not end")


def wait_for_unpinning() -> None:
    wait_for(lambda: not pinnings(), "a closed client's arena was not unpinned")


def require_fast_paths(daemon: Daemon) -> None:
    fallbacks = daemon.status().fallbacks
    require(not fallbacks, f"a slower path served: {'; '.join(fallbacks)}")
