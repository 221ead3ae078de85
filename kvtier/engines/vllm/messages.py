"""What the scheduler and the workers tell each other, through vLLM."""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvtier import ModelSpec
from kvtier.client.connectors.ranks import Share
from kvtier.client.connectors.serving import Reached

Media = list[tuple[int, int, str]]
Tables = tuple[list[int], ...]
"""A request's block ids, for each of vLLM's KV cache groups."""
SnapshotBlocks = dict[int, int]
"""For each of those groups, the block that belongs to a snapshot."""


class TokenSequence(NamedTuple):
    """Whose KV a job is about."""

    session: str | None
    tokens: "array[int]"
    """Not a list, which every worker would unpickle id by id ahead of its forward pass."""
    media: Media
    weights: str
    """The name of those that compute it."""
    tenant: str = ""
    """Empty for the engine's own."""
    user: str = ""


class BlockTransfer(NamedTuple):
    """The KV of a sequence up to `end`, in the engine's blocks."""

    sequence: TokenSequence
    tables: Tables
    starts: tuple[int, ...]
    """For each part, the first token to copy."""
    end: int
    snapshot: tuple[int, SnapshotBlocks] | None = None
    """With its position, which in a load is `end`."""


class BlockCopy(NamedTuple):
    """From one of the engine's blocks to another."""

    group: int
    source: int
    target: int


class LoadJob(NamedTuple):
    number: int
    request: str
    transfer: BlockTransfer
    local_tokens: int
    """vLLM's own hit, from which it goes on."""


class SaveJob(NamedTuple):
    number: int
    transfer: BlockTransfer
    stop: str | None
    """Why the request ended, or None while it runs."""
    output_tokens: int
    began_at: float
    """When the request arrived, in Unix time. A delete since then outlasts the save."""
    is_handoff: bool = False
    """It is a prefiller's."""
    bare_tokens: int = 0
    """In a decoder's last save: how many its prefiller has saved without the session."""

    @property
    def is_empty(self) -> bool:
        return self.transfer.sequence.session is None and not self.transfer.end


class AdapterName(NamedTuple):
    name: str
    is_loaded: bool
    """If not, it is the name of what the adapter's files hold."""


@dataclass
class HandshakeMetadata:
    number: int
    """Tells this worker from the others."""
    specs: dict[int, ModelSpec]
    """For each part of which it has layers."""
    machine: str
    numa_node: int | None
    has_gpu_tier: bool
    """Whether its KV is on a GPU, and the daemon keeps KV on GPUs too."""
    reached: Reached | None


class Assignment(NamedTuple):
    """The answer to a worker's handshake."""

    engine: int
    """The number under which it shares its jobs with other ranks."""
    shares: dict[int, Share]
    """For each of its parts."""
    is_writer: bool


@dataclass
class StepMetadata(KVConnectorMetadata):  # type: ignore[misc]
    """For one step."""

    loads: list[LoadJob]
    """They start before the forward pass."""
    saves: list[SaveJob]
    """They start after it, and may cover its tokens."""
    prefills: list[tuple[int, int]]
    """The spans that the pass computes, where it is worth timing."""
    scheduled_tokens: int
    weights: str
    is_idle: bool = False
    """The engine takes this step only to hear of its saves."""
    ended_loads: list[tuple[str, bool]] = field(default_factory=list)
    """Under `external_launcher`, the requests to report as loaded, and whether each failed."""
    copies: list[BlockCopy] = field(default_factory=list)
    """Of the recurrent state that the pass leaves, for this step's saves or later ones."""


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):  # type: ignore[misc]
    saves: Counter[int] = field(default_factory=Counter)
    """How many workers have finished with each save's blocks since the last step."""
    changed_adapters: set[int] = field(default_factory=set)
    """The LoRA ids that stand for other weights than they did."""
    evicted_adapters: set[int] = field(default_factory=set)
    load_tiers: list[tuple[str, dict[str, int]]] = field(default_factory=list)
    """For each request whose load a worker has ended, the tokens that it gained, by tier."""

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(
            self.saves + other.saves,
            self.changed_adapters | other.changed_adapters,
            self.evicted_adapters | other.evicted_adapters,
            self.load_tiers + other.load_tiers,
        )
