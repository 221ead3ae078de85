"""The file through which a stage reports. Each event has a `kind`."""

import contextlib
import json
from pathlib import Path
from typing import Any

Event = dict[str, Any]


def emit(file: Path, **event: Any) -> None:
    with file.open("a") as opened:
        # The first line break ends a line that a crash has cut short.
        opened.write(f"\n{json.dumps(event)}\n")


def read(file: Path, kind: str) -> list[Event]:
    events = []
    for line in file.read_text().splitlines():
        with contextlib.suppress(json.JSONDecodeError):
            events.append(json.loads(line))
    return [event for event in events if event["kind"] == kind]
