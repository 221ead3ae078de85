"""How many snapshots of recurrent state a workload writes and keeps, by the daemon's own rules."""

import numpy as np
from numpy.typing import ArrayLike

from kvtier.core.spec import ModelSpec
from kvtier.planning.models.architecture import Floats
from kvtier.planning.planner.worker import WorkerModel
from kvtier.planning.planner.workload import ReuseSpans
from kvtier.policy.costs.model import Costs
from kvtier.policy.costs.profiles import Link
from kvtier.policy.snapshots import PROMPT_MARGIN_TOKENS, payback_tokens, thin, wanted_positions

CHUNK_TOKENS = 256
_REQUESTS = 201
_LENGTHS = 12
_MOST_TURNS = 100
# The rules take time for each interval. Their answer grows only with the logarithm of these.
_MOST_PAYBACKS = 2**13


class SnapshotCounts:
    """All are 0 for a model with no state."""

    def __init__(self, worker: WorkerModel, disk: Link) -> None:
        self.size_bytes = worker.model.snapshot_bytes(worker.gpus)
        self.payback_tokens, self.per_turn = 0, 0.0
        self.reuse = worker.workload.reuse
        """The stretches that a restore can hit."""
        self._lengths, self._kept = np.ones(1), np.zeros(1)
        if not self.size_bytes:
            return
        costs = Costs(links={"disk": disk})
        costs.bind(b"", ModelSpec("planned", 1, 1, 1, "bfloat16"), worker.prefill)
        self.payback_tokens = payback_tokens(costs, b"", self.size_bytes)
        workload = worker.workload
        self.reuse = reuse = _up_to_snapshots(workload.reuse, self.payback_tokens)
        inputs, outputs = workload.input_tokens, workload.output_tokens
        hits, branches = np.zeros_like(inputs), np.zeros_like(inputs)
        np.maximum.at(hits, reuse.request, reuse.end)
        np.maximum.at(branches, workload.reuse.request, workload.reuse.end)
        ranks = np.linspace(0, len(inputs) - 1, _REQUESTS).astype(np.intp)
        sample = np.argsort(inputs - hits, kind="stable")[ranks]
        turns = np.column_stack([hits, branches, inputs, outputs])[sample].astype(int).tolist()
        self.per_turn = float(np.mean([len(self._taken(*turn)) for turn in turns]))
        added = (inputs - hits)[reuse.request[reuse.goes_on]]
        steps = int(added.mean()) if len(added) else 0, int(outputs.mean())
        count = min(round(1 / max(1 - workload.returning_share, 1e-9)), _MOST_TURNS)
        ends = np.maximum(np.concatenate([inputs + outputs, workload.session_tokens]), 1)
        self._lengths = np.unique(np.rint(np.geomspace(ends.min(), ends.max(), _LENGTHS)))
        self._kept = np.array([self._left(int(end), count, *steps) for end in self._lengths])

    def kept(self, tokens: ArrayLike) -> Floats:
        """By a conversation of this length, on average over its turns."""
        return np.asarray(np.interp(np.asarray(tokens, np.float64), self._lengths, self._kept))

    def _taken(self, hit: int, branch: int, prompt: int, reply: int) -> list[int]:
        payback = max(self.payback_tokens, prompt // _MOST_PAYBACKS)
        # As a daemon decides once its workers have timed their prefill.
        if (end := prompt - PROMPT_MARGIN_TOKENS) - hit < self.payback_tokens:
            return [prompt + reply]
        return [*wanted_positions(hit, branch, end, payback, CHUNK_TOKENS), prompt + reply]

    def _left(self, tokens: int, turns: int, new_tokens: int, reply: int) -> float:
        kept: list[int] = []
        counts = []
        step = max(new_tokens + reply, 1)
        for end in range(tokens, 0, -step)[:turns][::-1]:
            hit = kept[-1] if kept else 0
            for position in self._taken(hit, hit, end - reply, reply):
                kept = thin([*kept, position], self.payback_tokens)
            counts.append(len(kept))
        return sum(counts) / len(counts)


def _up_to_snapshots(reuse: ReuseSpans, payback: int) -> ReuseSpans:
    """A stretch with no snapshot at its end becomes part of its request's next, if there is one."""
    # A short prefix that conversations share does not earn one.
    is_kept = reuse.goes_on | (reuse.has_snapshot & (reuse.end >= payback))
    kept = ReuseSpans._make(column[is_kept] for column in reuse)
    follows = np.diff(kept.request, prepend=-1) == 0
    return kept._replace(start=np.roll(kept.end, 1) * follows)
