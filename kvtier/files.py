"""Changes to files that survive a power cut. They block, and raise `OSError`."""

import os
from pathlib import Path


def sync_folder(path: Path) -> None:
    """Make it durable that files in the folder were added, renamed or removed."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def replace_file(path: Path, text: str) -> None:
    """A crash leaves either the old text or the new. Only the owner may read it."""
    draft = path.with_suffix(".new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)
