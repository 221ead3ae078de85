"""An engine's recurrent state, which is a pure function of the prefix."""

import numpy as np

from tests.model.model import whole
from tests.support.kv import POISON

STATE = [((3, 100), "uint8"), ((4, 64, 64), "uint8")]


class State:
    """On the same device as `memory`, which holds the attention KV of the same prompt."""

    def __init__(self, memory):
        self._memory = memory
        self.tensors = self._placed(np.full(shape, POISON, np.uint8) for shape, _ in STATE)

    def _placed(self, arrays):
        return [self._memory.rig.tensor(array, self._memory.device) for array in arrays]

    def _values(self, position):
        rng = np.random.default_rng([position, *self._memory.tokens[:position]])
        return [rng.integers(0, 256, shape, np.uint8) for shape, _ in STATE]

    def snapshots(self, positions):
        return {at: self._placed(self._values(at)) for at in positions}

    def assert_at(self, position):
        """The state after so many tokens, and the attention KV of them all."""
        memory = self._memory
        for tensor, values in zip(self.tensors, self._values(position), strict=True):
            assert np.array_equal(memory.rig.read(tensor), values), f"wrong state at {position}"
        for layer, tensor in enumerate(memory.layers):
            right = memory.expected(layer, 0, position)
            is_right = (memory.rig.read(tensor) == right) | (right == POISON)
            assert is_right.all(), f"layer {layer} does not hold the tokens before {position}"

    def prefill_from(self, start):
        """Each call goes on from the state that the restore, or the call before, has left."""

        def prefill(first, end):
            if first > start:
                self.assert_at(first)
            self._memory.prefill(first, end)
            for tensor, values in zip(self.tensors, self._values(end), strict=True):
                np.copyto(tensor, values)

        return prefill


def positions(rng, end):
    """Where a turn takes snapshots: at its end, and perhaps at a whole chunk and elsewhere."""
    others = whole(end), whole(rng.randint(0, end)), rng.randint(0, end)
    return sorted({end, *rng.sample(others, rng.randint(0, 3))} - {0})
