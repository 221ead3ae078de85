import pytest
from kvtier_bench.replay import POLICIES, compare

from kvtier.planning.inputs.synthetic import coarsened, synthetic_trace

# How many requests, and how many blocks make one, so that the daemon has few chunks to move.
# A trace must still be so long that one request weighs well under the tolerance.
TRACES = {"heavy-tailed": (200, 2), "documents": (600, 3)}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("shape", TRACES)
def test_a_live_daemon_hits_what_the_simulator_says(shape, policy, tmp_path):
    count, factor = TRACES[shape]
    row = compare(coarsened(synthetic_trace(shape, count), factor), policy, 256, 0.2, tmp_path)
    assert row["simulated"] > 0.02
    assert row["live"] == pytest.approx(row["simulated"], abs=0.01)
