from collections import Counter

import pytest

from kvtier.transfer import Piece
from kvtier.transfer.outcomes import RestoreStats


class Heard:
    def __init__(self):
        self.outcomes = []

    def restored(self, outcome):
        self.outcomes.append(outcome)


@pytest.mark.parametrize("reason", ["recomputed", "unread"])
def test_what_was_stored_and_not_loaded_gets_the_closing_reason_once(reason):
    counters, heard = Counter(), Heard()
    stats = RestoreStats(counters, heard, None, 1000, Counter(new=100), began_at=0.0)
    stats.loaded(Piece(None, 600, 900), "s3")
    stats.close(reason)
    stats.close("unread")
    assert counters == {"hit_tokens.s3": 300, "miss_tokens.new": 100, f"miss_tokens.{reason}": 600}
    assert [outcome.loaded for outcome in heard.outcomes] == [{"s3": 300}]
