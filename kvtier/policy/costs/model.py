"""What loading and recomputing cost, fitted to what the daemon and its workers observe."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from kvtier.core.errors import InvalidArgument
from kvtier.core.namespace import hash_fields
from kvtier.core.snapshots import weights_of
from kvtier.core.spec import ModelSpec, block_bytes, is_state
from kvtier.policy.costs.fit import Fit, PrefillFit
from kvtier.policy.costs.profiles import GPUS, LINKS, PUBLISHED, Link, Prefill, prior
from kvtier.policy.state import State, reading

_VERSION = 1
_MAX_MODELS = 256
_MAX_NAMESPACES = 16384
_MAX_WORKERS = 1024
# Of fewer, one stall would be the fit. No hit would be loaded then, and nothing would correct it.
# The other tiers' priors can be wrong many times over, so their first timing counts.
_MIN_TRANSFERS = {"gpu": 3, "host": 3}
_REPORT_SECONDS = 60.0
_MAX_PRESSURE = 10.0
_HITS_PER_PROBE = 32
_UNKNOWN = Prefill(PUBLISHED.a, PUBLISHED.b, "guessed: the model is unknown", is_guess=True)
_UNKNOWN_TOKEN_BYTES = 128 * 1024

_K = TypeVar("_K")
_V = TypeVar("_V")


@dataclass
class _ModelCosts:
    prior: Prefill = _UNKNOWN
    fit: Fit = field(default_factory=PrefillFit)
    reports: dict[Hashable, tuple[float, float]] = field(default_factory=dict)
    """Per worker: how busy it was, and when."""
    busy: float = 0.0
    busy_until: float = 0.0
    declined_hits: int = 0
    state_name: str = ""
    """Where the model's recurrent state would be filed, which the same prefill rebuilds."""


@dataclass
class _Footprint:
    """The bytes that a hit needs, of one set of weights in all of its namespaces."""

    token_bytes: int = 0
    snapshot_bytes: int = 0


class _Bound(NamedTuple):
    model: _ModelCosts
    token_bytes: int
    footprint: _Footprint
    tenant: str


class Costs:
    """Models are named by a namespace's key. Namespaces that compute alike share their timings."""

    def __init__(self, gpu: str = "h100", links: Mapping[str, Link] | None = None) -> None:
        if gpu not in GPUS:
            raise InvalidArgument(f"gpu {gpu!r} has no profile; use one of {', '.join(GPUS)}")
        self.changes = 0
        """Grows whenever a cost may have changed, for those who keep answers."""
        self._gpu = gpu
        self._links = LINKS | dict(links or {})
        self._transfers: dict[str, Fit] = {}
        self._queued_bytes: dict[str, tuple[int, int]] = {}
        self._models: dict[str, _ModelCosts] = {}
        self._bound: dict[bytes, _Bound] = {}
        self._footprints: dict[tuple[str, ...], _Footprint] = {}

    def bind(
        self,
        namespace: bytes,
        spec: ModelSpec,
        prefill: Prefill | None = None,
        tenant: str = "",
        timed_by: str = "",
    ) -> None:
        """Say which model a namespace holds. `prefill` takes the place of its profile.

        Tenants share no timings: one could read another's load from them, or falsify them. But a
        trusted engine that serves several reports its timings once, under its own tenant, which
        is then `timed_by`.
        """
        bound, tenant = self._bound.get(namespace), timed_by or tenant
        if bound is not None and prefill is None and timed_by in ("", bound.tenant):
            return
        self.changes += 1
        size_bytes = block_bytes(spec) // spec.block_tokens
        fields: dict[str, str | int] = {"tenant": tenant, "name": spec.name, "dtype": spec.dtype}
        name = hash_fields((fields | {"ranks": spec.ranks, "kv": size_bytes}).items()).hex()[:32]
        state_name = hash_fields([("tenant", tenant), ("state", spec.name)]).hex()[:32]
        name = state_name if is_state(spec) else name
        model = self._models.get(name) or _ModelCosts()
        model.state_name = state_name
        model.prior = prefill or prior(spec, self._gpu)
        _put(self._models, name, model, _MAX_MODELS)
        weights = tenant, *weights_of(spec)
        footprint = self._footprints.get(weights) or _Footprint()
        if is_state(spec):
            footprint.snapshot_bytes = size_bytes
        else:
            footprint.token_bytes = max(footprint.token_bytes, size_bytes)
        _put(self._footprints, weights, footprint, _MAX_NAMESPACES)
        _put(self._bound, namespace, _Bound(model, size_bytes, footprint, tenant), _MAX_NAMESPACES)

    def observe_read(self, tier: str, size_bytes: int, seconds: float) -> None:
        """One restore's bytes from one tier took this long, apart from waiting for their turn."""
        self.changes += 1
        self._transfers.setdefault(f"read {tier}", Fit()).observe(1, size_bytes, seconds)

    def observe_write(self, tier: str, size_bytes: int, seconds: float) -> None:
        self.changes += 1
        self._transfers.setdefault(f"write {tier}", Fit()).observe(1, size_bytes, seconds)

    def observe_prefill(self, namespace: bytes, start: int, end: int, seconds: float) -> None:
        self.changes += 1
        for model in self._computed_with(namespace):
            model.fit.observe(end - start, end * end - start * start, seconds)

    def observe_queue(self, tier: str, read_bytes: int, write_bytes: int = 0) -> None:
        """What waits to be read from the tier, and to be written to it, from now on."""
        self.changes += 1
        self._queued_bytes[tier] = read_bytes, write_bytes

    def observe_load(self, namespace: bytes, worker: Hashable, busy: float, now: float) -> None:
        """`busy` is the share of the worker's compute that is taken, from 0 to 1."""
        self.changes += 1
        for model in self._computed_with(namespace) if busy >= 0 else ():
            _put(model.reports, worker, (min(busy, 1.0), now), _MAX_WORKERS)
            fresh = [share for share, at in model.reports.values() if now - at < _REPORT_SECONDS]
            model.busy, model.busy_until = sum(fresh) / len(fresh), now + _REPORT_SECONDS

    def _computed_with(self, namespace: bytes) -> list[_ModelCosts]:
        if (bound := self._bound.get(namespace)) is None:
            return []
        state = self._models.get(bound.model.state_name)
        return [bound.model] if state is None or state is bound.model else [bound.model, state]

    def link(self, tier: str, direction: str = "read") -> Link:
        link = self._links.get(tier, LINKS["disk"])
        fit = self._transfers.get(f"{direction} {tier}")
        if fit is not None and len(fit.timings) >= _MIN_TRANSFERS.get(tier, 1):
            latency, per_byte = fit.terms((link.latency_seconds, 1 / link.bytes_per_second))
            return Link(latency, 1 / per_byte)
        return link

    def queue_seconds(self, tier: str) -> float:
        """How long a new read waits. Reads go ahead of writes."""
        read_bytes = self._queued_bytes.get(tier, (0, 0))[0]
        # Each restore asks, and the link has to be fitted anew after the one before.
        return read_bytes / self.link(tier).bytes_per_second if read_bytes else 0.0

    def backlog_seconds(self, tier: str) -> float:
        """How long a new write waits."""
        write_bytes = self._queued_bytes.get(tier, (0, 0))[1]
        return self.queue_seconds(tier) + write_bytes / self.link(tier, "write").bytes_per_second

    def load_seconds(self, tier: str, size_bytes: int) -> float:
        link = self.link(tier)
        return self.queue_seconds(tier) + link.latency_seconds + size_bytes / link.bytes_per_second

    def prefill(self, namespace: bytes) -> Prefill:
        """The curve of a worker with nothing else to do."""
        if (bound := self._bound.get(namespace)) is None:
            return _UNKNOWN
        model = bound.model
        if not model.fit.timings:
            return model.prior
        return Prefill(*model.fit.terms(model.prior[:2]), "fitted to workers' timings")

    def is_measured(self, namespace: bytes) -> bool:
        """Whether workers' timings have taken the prior's place."""
        return namespace in self._bound and bool(self._bound[namespace].model.fit.timings)

    def declines_hit(self, namespace: bytes) -> bool:
        """Whether to turn down a hit that should load more slowly than it computes.

        A prior is no reason to. And now and then one is loaded all the same, or a tier that was
        once timed as slow would never be timed again.
        """
        if not self.is_measured(namespace):
            return False
        model = self._bound[namespace].model
        model.declined_hits += 1
        return model.declined_hits % _HITS_PER_PROBE > 0

    def pressure(self, namespace: bytes, now: float) -> float:
        """How many times dearer prefill is for the other work that it waits for or delays."""
        bound = self._bound.get(namespace)
        if bound is None or now >= bound.model.busy_until:
            return 1.0
        return 1 / max(1 - bound.model.busy, 1 / _MAX_PRESSURE)

    def prefill_seconds(self, namespace: bytes, start: int, end: int, now: float) -> float:
        return self.prefill(namespace).seconds(start, end) * self.pressure(namespace, now)

    def has_state(self, namespace: bytes) -> bool:
        """Whether it holds snapshots, or attention KV that needs one."""
        bound = self._bound.get(namespace)
        return bound is not None and bound.footprint.snapshot_bytes > 0

    def recompute_seconds_per_byte(self, namespace: bytes, end: int, now: float) -> float:
        """The mean over a prefix of `end` tokens, since a tail is of no use without its head.

        Nor is either of a snapshot and its attention KV, so both get the mean over the two.
        """
        bound = self._bound.get(namespace)
        curve = self.prefill(namespace)
        if bound is not None and (whole := bound.footprint).snapshot_bytes:
            seconds = (_UNKNOWN if curve.is_guess else curve).seconds(0, end)
            size_bytes = end * whole.token_bytes + whole.snapshot_bytes
            return seconds * self.pressure(namespace, now) / size_bytes
        if bound is None or curve.is_guess:
            # A guess would rank one model or one length over another on no evidence.
            return _UNKNOWN.a * self.pressure(namespace, now) / _UNKNOWN_TOKEN_BYTES
        return (curve.a + curve.b * end) * self.pressure(namespace, now) / bound.token_bytes

    def dump(self) -> State:
        return {
            "version": _VERSION,
            "transfers": {name: _timings(fit) for name, fit in self._transfers.items()},
            "models": {name: _timings(model.fit) for name, model in self._models.items()},
        }

    def load(self, state: object) -> None:
        """Take up what `dump` gave. Raises `DamagedState` or `NewerState`."""
        with reading("costs", state, _VERSION) as saved:
            transfers = {name: _fit(Fit(), rows) for name, rows in saved["transfers"].items()}
            models = {name: _fit(PrefillFit(), rows) for name, rows in saved["models"].items()}
        self.changes += 1
        self._transfers = transfers
        for name, fit in models.items():
            self._models.setdefault(name, _ModelCosts()).fit = fit


def _timings(fit: Fit) -> list[list[float]]:
    return [list(timing) for timing in fit.timings]


def _fit(fit: Fit, timings: list[list[float]]) -> Fit:
    for timing in timings:
        fit.observe(*timing)
    return fit


def _put(table: dict[_K, _V], key: _K, value: _V, limit: int) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
