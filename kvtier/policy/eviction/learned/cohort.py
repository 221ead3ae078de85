"""What the learner keeps about chunks, in the index and after they have left it."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count

from kvtier.policy.eviction.learned.features import UNKNOWN
from kvtier.policy.eviction.learned.sample import RequestSample
from kvtier.policy.index import Chunk, keys_of

SHARED_FORKS = 3
MARKS = frozenset({0, *(4**power for power in range(16))})
"""How far from a cohort's end the chunks lie that are remembered."""
_MIN_GHOSTS = 2**16
_CHUNKS_PER_GHOST = 4


@dataclass(slots=True, eq=False)
class Cohort:
    """Consecutive chunks that one request used last, and that are likely to return together."""

    at: float
    start: int
    end: int
    """In tokens. A short last chunk may hang on after `end`."""
    features: bytes = UNKNOWN
    priority: float = 1.0
    priority_session: bytes | None = None
    """The session that gave it a priority above 1. Only that one can lower it."""
    turn: int = 1
    forks: int = 0
    """How often requests have parted ways at `end`."""
    gap_stats: complex | None = None
    """Of the logarithms of its gaps, the running mean (real) and deviation (imaginary)."""
    context_tokens: int = 0
    """The prompt and the output of its request."""
    ticket: int = 0
    """Its row in the sample, if it has one."""


class Ghosts:
    """Recognises chunks that return after they have left the index.

    A few chunks stand for a cohort: its first, and those 0, 1, 4, 16... from its end. The others
    are known by the next of these that the returning prefix reaches.
    """

    def __init__(self, sample: RequestSample) -> None:
        self._sample = sample
        self._cohorts: OrderedDict[bytes, Cohort] = OrderedDict()

    def __len__(self) -> int:
        return len(self._cohorts)

    def remember(self, key: bytes, cohort: Cohort, chunks: int, now: float) -> None:
        """`chunks` is how many the tiers hold, which bounds how many are remembered."""
        self._cohorts[key] = cohort
        if len(self._cohorts) > _MIN_GHOSTS:
            # After the tiers have emptied, this shrinks by one each time, so as not to stall.
            excess = len(self._cohorts) - max(_MIN_GHOSTS, chunks // _CHUNKS_PER_GHOST)
            for _ in range(min(excess, 2)):
                self._sample.lose(self._cohorts.popitem(last=False)[1].ticket, now)

    def recall(self, chunks: Sequence[Chunk]) -> list[tuple[int, Cohort]]:
        """The places of the chunks that are remembered, with their cohorts."""
        cohorts, keys = self._cohorts, keys_of(chunks)
        places = compress(count(), map(cohorts.__contains__, keys))
        return [(at, cohorts.pop(keys[at])) for at in places]
