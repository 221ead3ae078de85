"""Which drives have seen every delete, so that one that has not can't bring deleted KV back."""

import json
import logging
import os
from collections.abc import Collection
from pathlib import Path

log = logging.getLogger(__name__)


class Roster:
    """A small file beside the histories. A drive that it does not name is taken as it is."""

    def __init__(self, path: Path | None) -> None:
        """Without a path, nothing outlasts the run."""
        self._path = path
        self._is_current: dict[int, bool] = {}
        if path and path.exists():
            try:
                listed = json.loads(path.read_bytes())
                self._is_current = {int(name, 16): value is True for name, value in listed.items()}
            except (ValueError, AttributeError):
                log.warning("%s is damaged, so every drive is taken as it is", path)

    def is_stale(self, drive_id: int) -> bool:
        return not self._is_current.get(drive_id, True)

    def add(self, drive_ids: Collection[int]) -> None:
        self._save(self._is_current | dict.fromkeys(drive_ids, True))

    def keep_only(self, drive_ids: Collection[int]) -> None:
        """All other drives have missed a delete. Durable when it returns."""
        self._save(dict.fromkeys(self._is_current, False) | dict.fromkeys(drive_ids, True))

    def _save(self, is_current: dict[int, bool]) -> None:
        if self._path and is_current != self._is_current:
            draft = self._path.with_suffix(".new")
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                json.dump({f"{one:016x}": value for one, value in is_current.items()}, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
            folder_fd = os.open(self._path.parent, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(folder_fd)
            finally:
                os.close(folder_fd)
        self._is_current = is_current
