"""The caches of several turns as one batch, which is padded on the left."""

from collections.abc import Sequence
from typing import Any

from kvtier.engines.transformers.caches import rows
from kvtier.engines.transformers.turn_cache import TurnCache


class BatchCache:
    """Generate with `inputs`, `take` each row at the step where it ends, and `finish`."""

    def __init__(self, turns: Sequence[TurnCache], width: int, copies: int = 1) -> None:
        """Each turn is prefilled but for its last token. The batch has `copies` rows for each."""
        self._turns = dict(enumerate(turns))
        self._copies = copies
        self._length = width - 1
        self._paddings = [self._length - turn.length for turn in turns]
        self._were_whole = [turn.live.is_whole for turn in turns]
        self._live = rows.join(
            [turn.live for turn in turns for _ in range(copies)],
            [padding for padding in self._paddings for _ in range(copies)],
            self._length,
        )
        # This frees each row's own memory.
        for row in self._turns:
            self._move_to_turn(row)

    @property
    def inputs(self) -> dict[str, Any]:
        return self._live.last_step_inputs(self._length, len(self._paddings) * self._copies)

    def take(self, row: int) -> None:
        """Give a turn what its first copy has now, unless it has been taken before."""
        if row in self._turns:
            self._move_to_turn(row)
            del self._turns[row]

    def finish(self) -> None:
        """Take the rows that are left, and make the cache an ordinary one."""
        for row in list(self._turns):
            self.take(row)
        self._live.release()

    def _move_to_turn(self, row: int) -> None:
        self._turns[row].live = rows.take(
            self._live, row * self._copies, self._paddings[row], was_whole=self._were_whole[row]
        )
