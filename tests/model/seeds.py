"""How long to run the model. `make test-model` sets these."""

import os


def _seeds():
    """MODEL_SEEDS is one seed, or a range such as 1-50."""
    first, _, last = os.environ.get("MODEL_SEEDS", "").partition("-")
    return range(int(first), int(last or first) + 1) if first else None


SEEDS = _seeds()
ROUNDS = int(os.environ.get("MODEL_ROUNDS", "1"))
