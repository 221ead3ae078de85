"""How soon each node should have a session restored, by the cost model."""

import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kvtier.cache import PEER, CacheManager
from kvtier.core.errors import Damaged
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import TOKEN_BYTES, Prompt, common_tokens
from kvtier.history import HistorySync, records
from kvtier.history.namespaces import Namespaces, decode_namespaces
from kvtier.history.session import Chain
from kvtier.policy.costs.model import Costs
from kvtier.policy.costs.profiles import Prefill
from kvtier.transfer.base import Target, targets
from kvtier.transfer.keys import whole_chunks
from kvtier.transfer.reach import by_model, reach
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.nodes_pb2 import Estimate

_MARK_BYTES = 8
_MAX_FIGURE = 1e12


def is_sound(estimate: Estimate) -> bool:
    """Another node's figures enter every node's forecast, so one that is absurd must not."""
    figures = (estimate.load_seconds, estimate.token_bytes, estimate.a, estimate.b)
    return all(0 <= one < _MAX_FIGURE for one in figures) and not len(estimate.marks) % _MARK_BYTES


@dataclass
class Estimator:
    sync: HistorySync
    namespaces: Namespaces
    cache: CacheManager

    async def here(self, tenant: str, session_id: str) -> Estimate | None:
        """From this node's copy of the session, if it has one. It asks nobody."""
        session, cache = None, self.cache
        with contextlib.suppress(Damaged):
            session = await self.sync.sessions.get(tenant, session_id)
        if session is None:
            return None
        chains = session.chains
        models = by_model(targets(self.namespaces, session))
        parts = max(models, key=lambda one: _saved_tokens(_namespaces(one), chains), default=[])
        estimate, history = self._of_model(_namespaces(parts)), session.history
        estimate.version, estimate.history_tokens = history.version, len(history.prompt)
        if parts:
            estimate.saved_tokens = _saved_tokens(_namespaces(parts), chains)
            estimate.chunk_tokens = parts[0].namespace.spec.chunk_tokens
            whole = whole_chunks(parts[0], estimate.saved_tokens)
            estimate.marks = b"".join(info.key[:_MARK_BYTES] for info in whole)
            estimate.held_tokens, sizes, _ = reach(cache.placement, parts, cache.local_tiers)
            cache.note_queues()
            estimate.load_seconds = sum(cache.costs.load_seconds(*one) for one in sizes.items())
        return estimate

    async def in_s3(self, tenant: str, session_id: str, deadline: Deadline) -> Estimate | None:
        """From the head alone: a node that routers ask must not collect every history."""
        if (head := await self.sync.inventory.peek(tenant, session_id, deadline)) is None:
            return None
        chains = records.decode_chains(head.chains)
        named = (one for one in decode_namespaces(head.namespaces) if one.tenant == tenant)
        live = filter(self.namespaces.is_live, named)
        models = map(_namespaces, by_model(Target(one, Prompt(), None) for one in live))
        parts = max(models, key=lambda one: _saved_tokens(one, chains), default=[])
        estimate = self._of_model(parts)
        estimate.version, estimate.saved_tokens = head.version, _saved_tokens(parts, chains)
        estimate.history_tokens = max(head.tokens, estimate.saved_tokens)
        return estimate

    def _of_model(self, parts: Sequence[Namespace]) -> Estimate:
        costs, key, token_bytes, state_bytes = self.cache.costs, b"", 0.0, 0
        for part in parts:
            self.cache.bind(part)
            key, tokens = part.key, part.spec.chunk_tokens
            if part.is_state:
                state_bytes += part.size_bytes(tokens)
            else:
                token_bytes += part.size_bytes(tokens) / tokens
        curve, pressure = costs.prefill(key), costs.pressure(key, time.time())
        return Estimate(
            token_bytes=token_bytes,
            state_bytes=state_bytes,
            a=curve.a * pressure,
            b=curve.b * pressure,
            is_measured=costs.is_measured(key),
        )


def _namespaces(parts: Sequence[Target]) -> list[Namespace]:
    return [part.namespace for part in parts]


def _saved_tokens(parts: Sequence[Namespace], chains: Mapping[bytes, Chain]) -> int:
    """How far one model's KV was saved. With state, that is to a snapshot."""
    saved = {part: chains.get(part.key, Chain()) for part in parts}
    if not parts or not parts[0].is_state:
        return max((chain.tokens for chain in saved.values()), default=0)
    end = min(chain.tokens + part.spec.block_tokens - 1 for part, chain in saved.items())
    return max((at for at, _ in saved[parts[0]].snapshots if at <= end), default=0)


class RestoreForecast:
    """A session in the fleet. A node loads what it has, then what a peer has, then from S3."""

    def __init__(
        self,
        costs: Costs,
        by_node: Mapping[str, Estimate],
        others: Iterable[Estimate],
        has_s3: bool,
    ) -> None:
        self._costs = costs
        self._by_node = by_node
        self._has_s3 = has_s3
        known = [*by_node.values(), *others]
        self._latest = max(
            known, key=lambda one: (one.version, one.saved_tokens), default=Estimate()
        )
        self._best = max(
            by_node.values(),
            key=lambda one: (self._held(one), -one.load_seconds),
            default=Estimate(),
        )

    def _held(self, estimate: Estimate) -> int:
        latest = self._latest
        held = min(estimate.held_tokens, latest.saved_tokens)
        if estimate.version != latest.version and latest.chunk_tokens:
            common = common_tokens(estimate.marks, latest.marks) * TOKEN_BYTES // _MARK_BYTES
            held = min(held, common * latest.chunk_tokens)
            # An earlier turn's snapshot spares no bytes of a later one's.
            return held if latest.token_bytes or held == latest.saved_tokens else 0
        return held

    def tokens(self, node: str) -> int:
        return self._held(self._by_node[node]) if node in self._by_node else 0

    def seconds(self, node: str) -> float:
        latest, best, costs = self._latest, self._best, self._costs
        own = self._by_node.get(node)
        worker = own if own and (own.token_bytes or own.state_bytes) else latest
        curve = Prefill(worker.a, worker.b, "")
        held = self.tokens(node)
        at_peer = max(held, self._held(best))
        saved = max(at_peer, latest.saved_tokens if self._has_s3 else 0)
        # The peer must load it too, so fetching is never sooner than going there.
        read_seconds = best.load_seconds * (at_peer - held) / max(best.held_tokens, 1)
        loads = (
            (0, held, own.load_seconds if own else 0.0),
            (
                held,
                at_peer,
                read_seconds + costs.load_seconds(PEER, self._bytes(held, at_peer, saved)),
            ),
            (at_peer, saved, costs.load_seconds("s3", self._bytes(at_peer, saved, saved))),
        )
        # As in a restore, only a measured prefill takes work from a tier.
        return curve.seconds(saved, max(saved, latest.history_tokens)) + sum(
            min(seconds, curve.seconds(start, end)) if worker.is_measured else seconds
            for start, end, seconds in loads
            if start < end
        )

    def _bytes(self, start: int, end: int, saved: int) -> int:
        """Only the last stretch brings a snapshot."""
        latest = self._latest
        return int((end - start) * latest.token_bytes) + latest.state_bytes * (end == saved)
