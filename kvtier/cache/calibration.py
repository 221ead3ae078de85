"""Keeps the measured costs, and what the policy has learned, across restarts."""

import json
import logging
from collections.abc import Callable
from functools import partial

from kvtier.cache.base import StateStore
from kvtier.core.errors import Damaged, StartupError
from kvtier.policy.costs.model import Costs
from kvtier.policy.eviction.base import Policy
from kvtier.policy.eviction.factory import dump_learning, load_learning
from kvtier.policy.state import DamagedState, NewerState, State

log = logging.getLogger(__name__)


class Calibration:
    def __init__(self, store: StateStore, costs: Costs, policy: Policy) -> None:
        self._store = store
        self._parts: dict[bytes, tuple[Callable[[], State | None], Callable[[object], None]]] = {
            b"costs": (costs.dump, costs.load),
            b"learning": (partial(dump_learning, policy), partial(load_learning, policy)),
        }
        self._written: dict[bytes, bytes] = {}

    def recover(self) -> None:
        for key, (_, load) in self._parts.items():
            try:
                if (row := self._store.read(key)) is not None:
                    load(json.loads(row))
                    self._written[key] = row
            except NewerState as error:
                raise StartupError(str(error)) from None
            except (Damaged, DamagedState, ValueError) as error:
                log.warning("the cost model starts afresh: %s", error)

    async def write(self) -> None:
        states = {key: dump() for key, (dump, _) in self._parts.items()}
        rows = {key: json.dumps(state).encode() for key, state in states.items() if state}
        changed = {key: row for key, row in rows.items() if row != self._written.get(key)}
        if changed:
            await self._store.write(changed)
            self._written |= changed
