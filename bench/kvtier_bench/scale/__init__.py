"""One daemon with a large store: its restarts, its calls, its stalls, and many clients.

The store is written straight into the daemon's formats, with chunks of 1 KiB so that the
bookkeeping is what is measured. Each part runs on a copy that starts outside the page cache. A
restart lasts from the signal, with 500 saves just made, to the end of a restore that hits on disk.
A call is timed on the large store and right after on one of 1,000 sessions, in 500 pairs. Two
clients and 64 alternate for three rounds. A stall is the longest gap between two ticks of a 5 ms
timer on the daemon's loop, so it includes waiting for a core; under 10 ms counts as 10.
"""

from kvtier_bench.scale.command import app

__all__ = ["app"]
