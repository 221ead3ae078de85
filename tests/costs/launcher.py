"""`kvtier serve`, with disk reads that a test can slow down, hold back or fail.

The first argument is a JSON file of rules, which is read anew for each chunk.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvtier.cli.serve import main
from kvtier.tiers.base import TierError, read_on
from kvtier.tiers.disk import DiskTier


def ruled(start_reads, file):
    def ruled_read(tier, chunk, into):
        while chunk.start in (rules := json.loads(file.read_text()))["held"]:
            time.sleep(0.005)
        if chunk.start in rules["failing"]:
            raise TierError("the test fails this read")
        time.sleep(rules["seconds"])
        ((_, reading),) = start_reads(tier, [(chunk, into)])
        if error := reading.result()[0]:
            raise error

    return ruled_read


if __name__ == "__main__":
    DiskTier.read, threads = (
        ruled(DiskTier.start_reads, Path(sys.argv.pop(1))),
        ThreadPoolExecutor(4),
    )
    DiskTier.start_reads = lambda tier, reads: read_on(threads, tier, reads)
    main()
