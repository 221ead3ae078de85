"""What the daemon remembers of its drives: which have seen every delete, and where they were."""

import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from kvtier.files import replace_file

log = logging.getLogger(__name__)


class Roster:
    """A small file beside the histories. A drive that it does not name is taken as it is."""

    def __init__(self, path: Path | None) -> None:
        """Without a path, nothing outlasts the run."""
        self._path = path
        self._is_current: dict[int, bool] = {}
        self.mounts: dict[str, str] = {}
        """By each drive's folder, the mount point that it last lay under."""
        if path and path.exists():
            try:
                saved = json.loads(path.read_bytes())
                self._is_current = {int(one, 16): is_so for one, is_so in saved["current"].items()}
                self.mounts = {folder: str(mount) for folder, mount in saved["mounts"].items()}
            except (ValueError, AttributeError, LookupError, TypeError):
                log.warning("%s is damaged, so every drive is taken as it is", path)

    def is_stale(self, drive_id: int) -> bool:
        """A stale drive could bring deleted KV back."""
        return not self._is_current.get(drive_id, True)

    def has_others(self, drive_ids: Collection[int]) -> bool:
        """Whether any drive but these is current."""
        return any(is_so and one not in drive_ids for one, is_so in self._is_current.items())

    def add(self, drive_ids: Collection[int], mounts: Mapping[str, str] | None = None) -> None:
        is_current = self._is_current | dict.fromkeys(drive_ids, True)
        self._save(is_current, self.mounts if mounts is None else dict(mounts))

    def keep_only(self, drive_ids: Collection[int]) -> None:
        """All other drives have missed a delete. Durable when it returns."""
        is_current = dict.fromkeys(self._is_current, False) | dict.fromkeys(drive_ids, True)
        self._save(is_current, self.mounts)

    def _save(self, is_current: dict[int, bool], mounts: dict[str, str]) -> None:
        if self._path and (is_current, mounts) != (self._is_current, self.mounts):
            current = {f"{one:016x}": is_so for one, is_so in is_current.items()}
            replace_file(self._path, json.dumps({"current": current, "mounts": mounts}))
        self._is_current, self.mounts = is_current, mounts
