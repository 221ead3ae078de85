"""Lets a decoder's lookup wait for the KV that its prefiller is still saving."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from kvtier.core.namespace import Namespace
from kvtier.transfer.base import Target
from kvtier.transfer.restore import Restores
from kvtier.wire.deadline import Deadline

# Only asking tells of a save on another daemon. Each pause is longer than the last by this factor.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _BACK_OFF = 0.005, 0.25, 1.5


@dataclass
class Handoffs:
    _waiting: dict[asyncio.Event, tuple[bytes, int]] = field(default_factory=dict)
    """Each with its namespace, and the position that it waits for."""

    def stored(self, namespace: Namespace, end: int) -> None:
        """Wakes those that a save up to `end` may be meant for."""
        for event, (key, awaited) in self._waiting.items():
            if key == namespace.key and 0 <= end - awaited <= namespace.spec.chunk_tokens:
                event.set()

    async def wait(
        self,
        restores: Restores,
        find_target: Callable[[], Awaitable[Target]],
        tokens: range,
        until: Deadline,
        deadline: Deadline,
    ) -> None:
        """Returns once these tokens are stored, or at `until`. The save may make the session."""
        namespace, prompt, _ = target = await find_target()
        start, end = tokens.start, min(tokens.stop, len(prompt))
        end -= end % namespace.spec.block_tokens
        pause = _FIRST_PAUSE_SECONDS if restores.locator.is_shared else _LONGEST_PAUSE_SECONDS
        self._waiting[saved := asyncio.Event()] = namespace.key, end
        try:
            while start < end and restores.may_serve(namespace):
                pieces = await restores.match(target, start, end, False, deadline)
                if (pieces and pieces[-1].end == end) or not until.left_seconds:
                    return
                if pieces and not namespace.is_state:
                    start = pieces[-1].end
                timer = asyncio.get_running_loop().call_at(until.within(pause).at, saved.set)
                await saved.wait()
                timer.cancel()
                saved.clear()
                pause, target = min(_BACK_OFF * pause, _LONGEST_PAUSE_SECONDS), await find_target()
        finally:
            del self._waiting[saved]
