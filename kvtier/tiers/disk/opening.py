"""Opens all drives at once, and leaves out those that fail."""

import logging
import math
import os
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from kvtier.core.errors import StartupError
from kvtier.tiers.disk import listing
from kvtier.tiers.disk.drive import Drive, Quota
from kvtier.tiers.disk.roster import Roster
from kvtier.tiers.disk.shrink import shrink
from kvtier.tiers.disk.workers import Workers

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 60.0
"""How long the start waits for the other drives, once one is open."""


def open_drives(
    paths: Sequence[Path], quota: Quota, roster: Roster
) -> tuple[list[Drive], dict[Path, str]]:
    """Gives at least one drive, and the reason for each that is left out."""
    refuse_repeats(paths)
    workers = Workers("kvtier-disk-open", len(paths))
    opening = {
        path: workers.submit(partial(_open, path, quota, roster), math.inf) for path in paths
    }
    waited = set(opening.values())
    while waited and all(one.exception() for one in opening.values() if one not in waited):
        waited = wait(waited, return_when=FIRST_COMPLETED).not_done
    if not wait(waited, PATIENCE_SECONDS).not_done:
        workers.close()
    with ExitStack() as stack:
        for future in opening.values():
            stack.callback(future.add_done_callback, _close)
        drives, lost = _sort_out(opening)
        _refuse_copies(drives)
        _fit(drives, lost)
        if not drives:
            path, reason = next(iter(lost.items()))
            raise StartupError(
                f"the disk tier can't open {path}: {reason}; "
                "mend that, choose another data_dir or disk_dirs, or set disk_size to 0"
            )
        stack.pop_all()
    for path, reason in lost.items():
        log.error("the disk tier goes on without %s: %s", path, reason)
        opening[path].add_done_callback(_close)
    mounts = {name: roster.mounts[name] for name in map(str, lost) if name in roster.mounts}
    mounts |= {str(drive.path): _mount_point(drive.path) for drive in drives}
    with suppress(OSError):  # The next delete tries again.
        roster.add([drive.id for drive in drives], mounts)
    return drives, lost


def _mount_point(path: Path) -> str:
    real = path.resolve()
    return str(next(filter(os.path.ismount, [real, *real.parents])))


def _open(path: Path, quota: Quota, roster: Roster) -> Drive:
    check_mounted(path, roster)
    return Drive(path, quota, roster)


def check_mounted(path: Path, roster: Roster) -> None:
    """Without its mount, a drive's folder would be made anew, and fill the file system below."""
    mount = roster.mounts.get(str(path))
    if mount and not os.path.ismount(mount) and not (path / "id").exists():
        raise FileNotFoundError(f"nothing is mounted at {mount}, where it was")


def refuse_repeats(paths: Sequence[Path]) -> None:
    real = [os.path.realpath(path) for path in paths]
    for at, path in enumerate(paths):
        if (first := real.index(real[at])) < at:
            raise StartupError(
                f"disk_dirs names the same folder twice, as {paths[first]} and {path}; "
                "give each drive once"
            )


def _refuse_copies(drives: Sequence[Drive]) -> None:
    """The roster could not tell which of the two has missed a delete."""
    seen: dict[int, Drive] = {}
    for drive in drives:
        if (other := seen.setdefault(drive.id, drive)) is not drive:
            raise StartupError(
                f"{other.path} and {drive.path} are copies of one drive's folder; empty one of them"
            )


def _sort_out(opening: dict[Path, Future[Drive]]) -> tuple[list[Drive], dict[Path, str]]:
    drives, lost = [], {}
    for path, future in opening.items():
        if not future.done():
            lost[path] = f"it did not open within {PATIENCE_SECONDS:.0f} s of the first drive"
        elif isinstance(error := future.exception(), OSError):
            lost[path] = str(error)
        else:
            drives.append(future.result())
    return drives, lost


def _close(opening: Future[Drive]) -> None:
    if not opening.exception():
        opening.result().close()


def _fit(drives: list[Drive], lost: dict[Path, str]) -> None:
    """Leave each chunk on one drive, and each drive within its quota."""
    if len(drives) > 1:
        for key in listing.repeated_keys([drive.records() for drive in drives]):
            holders = [drive for drive in drives if drive.find(key)["serial"][0]]
            holders.sort(key=lambda drive: int(drive.find(key)["serial"][0]))
            for drive in holders[:-1]:
                drive.forget(key)
    if too_large := [drive for drive in drives if drive.is_too_large]:
        used_at = listing.last_uses([drive.records() for drive in drives])
        for drive in too_large:
            try:
                shrink(drive, drive.records(), used_at)
            except OSError as error:
                drives.remove(drive)
                lost[drive.path] = str(error)
