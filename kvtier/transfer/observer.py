"""Who hears what each read found and each save stored, in order to explain a miss later."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from kvtier.transfer.base import Piece, Target


class TransferObserver(Protocol):
    """All of it is called on the hot path."""

    def reading(self, session_id: str | None) -> None:
        """This task begins a read under that id, whether or not such a session exists."""

    def matched(self, target: Target, pieces: Sequence[Piece], start: int, end: int) -> None: ...

    def restoring(self, missed: Counter[str]) -> None:
        """The read is a restore. The counter gains what it then fails to hand over."""

    def declined(self, load_seconds: float, recompute_seconds: float) -> None:
        """The read has turned down a hit, for these predictions."""

    def saving(self, target: Target, kv_tokens: int) -> Callable[[bytes, int], None]:
        """Gives what to call at its end, with the last stored chunk's key and that chunk's end."""
