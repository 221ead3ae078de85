"""Keeps the measured costs, and what the policy has learned, across restarts."""

import json
import logging
from collections.abc import Callable
from functools import partial

from kvtier.cache.manager import CacheManager
from kvtier.core.errors import StartupError
from kvtier.history.database import Damaged, Put
from kvtier.history.journal import Journal
from kvtier.policy.factory import dump_learning, load_learning
from kvtier.policy.state import DamagedState, NewerState, State

log = logging.getLogger(__name__)


class Calibration:
    def __init__(self, journal: Journal, mover: CacheManager) -> None:
        self._journal = journal
        policy = mover.placement.policy
        self._parts: dict[bytes, tuple[Callable[[], State | None], Callable[[object], None]]] = {
            b"costs": (mover.costs.dump, mover.costs.load),
            b"learning": (partial(dump_learning, policy), partial(load_learning, policy)),
        }
        self._written: dict[bytes, bytes] = {}

    def recover(self) -> None:
        for key, (_, load) in self._parts.items():
            try:
                with self._journal.database.snapshot() as snapshot:
                    row = snapshot.get("state", key)
                if row is not None:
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
            await self._journal.commit([Put("state", key, row) for key, row in changed.items()])
            self._written |= changed
