"""Checks the session database of a daemon that has yet to start."""

import multiprocessing
import shutil
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

from kvtier.cli.doctor.finding import Outcomes
from kvtier.core.errors import Damaged
from kvtier.core.units import format_size
from kvtier.history.database.database import refusal
from kvtier.history.database.inspection import Inspection, inspect
from kvtier.history.database.keys import KEY_FILE
from kvtier.server.locks import check_folder_is_free


def check_sessions(data_dir: Path) -> Outcomes:
    check_folder_is_free(data_dir)
    if not (path := data_dir / "sessions").exists():
        return
    try:
        found = _inspect_apart(path)
    finally:
        # Holding the lock would turn a daemon away, so one may have started meanwhile.
        check_folder_is_free(data_dir)
    of_all = f"of the {found.sessions:,} sessions in {path}"
    if found.keyless:
        advice = f"put back the file {KEY_FILE!r} that was copied together with its data.mdb"
        yield "fail", f"the keys don't decrypt {found.keyless:,} {of_all}; {advice}"
    if found.damaged:
        yield "warn", f"damage hides {found.damaged:,} {of_all}; restore them from a backup"
    if not (found.keyless or found.damaged):
        yield "ok", f"{path} opens, with {found.sessions:,} sessions"
    if found.upgrade_bytes:
        upgrade = (
            f"the next start upgrades it, which takes up to {format_size(found.upgrade_bytes)}"
        )
        if found.upgrade_bytes > shutil.disk_usage(path).free:
            yield "fail", f"{upgrade}; free that much on its disk"
        else:
            yield "warn", f"{upgrade} and can't be undone; export a backup first"


def _inspect_apart(path: Path) -> Inspection:
    """LMDB trusts its pages, so a damaged one can crash the process that reads it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(inspect, path).result()
        except BrokenProcessPool:
            raise refusal(path, Damaged("reading it crashes LMDB")) from None
