"""Runs the disk tier's migration, which can take far longer than any other start."""

import math
import os
import signal
import time
from pathlib import Path

from kvtier.server.monitoring.systemd import extend_start
from kvtier.tiers.disk import DiskTier, migration

_EXTEND_EVERY_SECONDS = 10.0


def migrate_disk(default_folder: Path, disk: DiskTier) -> None:
    """The loop is blocked meanwhile, so a signal to stop exits at once. The next start resumes."""
    extended_at = -math.inf

    def on_progress() -> None:
        nonlocal extended_at
        if time.monotonic() - extended_at >= _EXTEND_EVERY_SECONDS:
            extended_at = time.monotonic()
            extend_start()

    for path in migration.old_files(default_folder, disk):
        stops = (signal.SIGTERM, signal.SIGINT)
        handlers = {number: signal.signal(number, lambda *_: os._exit(0)) for number in stops}
        try:
            migration.migrate(path, disk, on_progress)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
                signal.siginterrupt(number, False)  # As the loop had set it.
