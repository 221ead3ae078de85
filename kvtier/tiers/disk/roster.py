"""What the daemon remembers of its drives: which have seen every delete, and where they were."""

import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from kvtier.files import replace_file
from kvtier.tiers.disk.delete_count import read_count

log = logging.getLogger(__name__)


class _Entries(NamedTuple):
    """As the file has them, with each drive's id in hex."""

    current: dict[str, bool]
    mounts: dict[str, str]


def _name(drive_id: int) -> str:
    return f"{drive_id:016x}"


class Roster:
    """A small file beside the histories. A drive that it does not name is taken as it is.

    A change is durable when it returns. Changes are for one thread at a time.
    """

    def __init__(self, path: Path | None) -> None:
        """Without a path, nothing outlasts the run."""
        self._path = path
        self._entries = _Entries({}, {})
        if path and path.exists():
            try:
                saved = json.loads(path.read_bytes())
                self._entries = _Entries(
                    {_name(int(one, 16)): is_so for one, is_so in saved["current"].items()},
                    {folder: str(mount) for folder, mount in saved["mounts"].items()},
                )
            except (ValueError, AttributeError, LookupError, TypeError, OverflowError):
                log.warning("%s is damaged, so every drive is taken as it is", path)

    @property
    def mounts(self) -> Mapping[str, str]:
        """By each drive's folder, the mount point that it last lay under."""
        return self._entries.mounts

    def is_stale(self, drive_id: int) -> bool:
        """A stale drive could bring deleted KV back."""
        return not self._entries.current.get(_name(drive_id), True)

    def deletes(self, drive_id: int) -> int:
        """The drive has committed at least so many."""
        return max((read_count(file) or 0 for file in self.count_files(drive_id)), default=0)

    def count_files(self, drive_id: int) -> list[Path]:
        """Where the drive is to repeat its count of deletes, for `deletes`."""
        return [self._path.with_suffix(f".{_name(drive_id)}.deletes")] if self._path else []

    def has_others(self, drive_ids: Collection[int]) -> bool:
        """Whether any drive but these is current."""
        names = set(map(_name, drive_ids))
        return any(is_so and one not in names for one, is_so in self._entries.current.items())

    def add(self, drive_ids: Collection[int], mounts: Mapping[str, str] | None = None) -> None:
        self._set_current(self._entries.current, drive_ids)
        if mounts is not None:
            self._save(self._entries._replace(mounts=dict(mounts)))

    def keep_only(self, drive_ids: Collection[int]) -> None:
        """All other drives have missed a delete."""
        self._set_current(dict.fromkeys(self._entries.current, False), drive_ids)

    def _set_current(self, others: dict[str, bool], drive_ids: Collection[int]) -> None:
        current = others | dict.fromkeys(map(_name, drive_ids), True)
        self._save(self._entries._replace(current=current))

    def _save(self, entries: _Entries) -> None:
        if self._path and entries != self._entries:
            replace_file(self._path, json.dumps(entries._asdict()))
        self._entries = entries
