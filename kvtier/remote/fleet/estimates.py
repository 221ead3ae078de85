"""How soon each node should have a session restored, by the cost model."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile

from kvtier.cache import PEER, CacheManager
from kvtier.core.errors import Damaged
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import TOKEN_BYTES, common_tokens
from kvtier.history import HistorySync
from kvtier.history.namespaces import Namespaces, decode_namespaces
from kvtier.policy.costs.model import Costs
from kvtier.policy.costs.profiles import Prefill
from kvtier.transfer.base import targets
from kvtier.transfer.keys import whole_chunks
from kvtier.transfer.matching import stored_prefix
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.nodes_pb2 import Estimate

_MARK_BYTES = 8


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
        found = targets(self.namespaces, session)
        target = max(found, key=lambda one: session.chains[one.namespace.key].tokens, default=None)
        estimate, history = self._of_model(target.namespace if target else None), session.history
        estimate.version, estimate.history_tokens = history.version, len(history.prompt)
        if target is not None:
            estimate.saved_tokens = session.chains[target.namespace.key].tokens
            estimate.chunk_tokens = target.namespace.spec.chunk_tokens
            whole = whole_chunks(target, estimate.saved_tokens)
            estimate.marks = b"".join(info.key[:_MARK_BYTES] for info in whole)
            sizes, pieces = Counter[str](), stored_prefix(cache.index, target)
            for piece in takewhile(lambda one: one.tiers & cache.local_tiers, pieces):
                if tier := cache.placement.fastest(piece.chunks[0]):
                    sizes[tier.name] += piece.size_bytes
                estimate.held_tokens = piece.end
            cache.note_queues()
            estimate.load_seconds = sum(cache.costs.load_seconds(*one) for one in sizes.items())
        return estimate

    async def in_s3(self, tenant: str, session_id: str, deadline: Deadline) -> Estimate | None:
        """From the head alone: a node that routers ask must not collect every history."""
        if (head := await self.sync.inventory.peek(tenant, session_id, deadline)) is None:
            return None
        reach = {chain.namespace: chain.tokens for chain in head.chains}
        named = (one for one in decode_namespaces(head.namespaces) if one.tenant == tenant)
        live = filter(self.namespaces.is_live, named)
        namespace = max(live, key=lambda one: reach.get(one.key, 0), default=None)
        estimate = self._of_model(namespace)
        estimate.version = head.version
        estimate.saved_tokens = reach.get(namespace.key, 0) if namespace else 0
        estimate.history_tokens = max(head.tokens, estimate.saved_tokens)
        return estimate

    def _of_model(self, namespace: Namespace | None) -> Estimate:
        costs, key, token_bytes = self.cache.costs, b"", 0.0
        if namespace is not None:
            self.cache.bind(namespace)
            tokens = namespace.spec.chunk_tokens
            key, token_bytes = namespace.key, namespace.size_bytes(tokens) / tokens
        curve, pressure = costs.prefill(key), costs.pressure(key, time.time())
        return Estimate(
            token_bytes=token_bytes,
            a=curve.a * pressure,
            b=curve.b * pressure,
            is_measured=costs.is_measured(key),
        )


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
            return min(held, common * latest.chunk_tokens)
        return held

    def tokens(self, node: str) -> int:
        return self._held(self._by_node[node]) if node in self._by_node else 0

    def seconds(self, node: str) -> float:
        latest, best, costs = self._latest, self._best, self._costs
        own = self._by_node.get(node)
        worker = own if own and own.token_bytes else latest
        curve = Prefill(worker.a, worker.b, "")
        held = self.tokens(node)
        at_peer = max(held, self._held(best))
        saved = max(at_peer, latest.saved_tokens if self._has_s3 else 0)
        # The peer must load it too, so fetching is never sooner than going there.
        read_seconds = best.load_seconds * (at_peer - held) / max(best.held_tokens, 1)
        loads = (
            (0, held, own.load_seconds if own else 0.0),
            (held, at_peer, read_seconds + costs.load_seconds(PEER, self._bytes(at_peer - held))),
            (at_peer, saved, costs.load_seconds("s3", self._bytes(saved - at_peer))),
        )
        # As in a restore, only a measured prefill takes work from a tier.
        return curve.seconds(saved, max(saved, latest.history_tokens)) + sum(
            min(seconds, curve.seconds(start, end)) if worker.is_measured else seconds
            for start, end, seconds in loads
            if start < end
        )

    def _bytes(self, tokens: int) -> int:
        return int(tokens * self._latest.token_bytes)
