import re
from pathlib import Path

import kvtier
from kvtier.server.monitoring.state import COUNTERS


def test_every_counter_that_the_daemon_keeps_is_a_metric():
    source = "".join(path.read_text() for path in Path(kvtier.__file__).parent.rglob("*.py"))
    kept = set(re.findall(r'counters\[f?"(\w+)(\.)?[^\]]*\] \+=', source))
    assert len(kept) > 10
    assert kept <= {key.partition(".")[:2] for key in COUNTERS}
