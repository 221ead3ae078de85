"""`kvtier serve` on the stand-in GPU, with a disk that fails while a file says so."""

import errno
import os
from functools import partial
from pathlib import Path
from unittest import mock

from kvtier.cli import serve
from kvtier.tiers.bucket import RetryPolicy, bucket
from kvtier.tiers.disk.extents import ExtentFiles
from kvtier.tiers.disk.index import Index
from tests.memory import late_device
from tests.model.planted import BUGS, PAIR_BUGS

DISK_FAULTS = {
    "read error": (ExtentFiles, "read", errno.EIO),
    "write error": (ExtentFiles, "write", errno.EIO),
    "no space": (Index, "put", errno.ENOSPC),
    # The chunks are in the file by then.
    "sync error": (ExtentFiles, "sync", errno.EIO),
}


def _failing(method, switch, code):
    def call(*arguments, **options):
        if switch.exists():
            raise OSError(code, os.strerror(code))
        return method(*arguments, **options)

    return call


def _plant(bug):
    real = getattr(bug.owner, bug.name)
    setattr(bug.owner, bug.name, lambda *given, **named: bug.instead(real, *given, **named))


def main(folder, bug):
    if bug is not None:
        _plant((BUGS | PAIR_BUGS)[bug])
    for fault, (owner, name, code) in DISK_FAULTS.items():
        mock.patch.object(
            owner, name, _failing(getattr(owner, name), Path(folder, fault), code)
        ).start()
    # Calls to S3 resume at once after an outage, so that a run can have many.
    bucket.RetryPolicy = partial(RetryPolicy, backoff_seconds=0.01, breaker_seconds=0.1)
    with late_device.installed():
        serve.main()
