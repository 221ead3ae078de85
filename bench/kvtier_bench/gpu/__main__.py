"""Runs one part for `make gpu-check`: python -m kvtier_bench.gpu PART EVENTS_FILE

Each finding is appended as a line of JSON once it is known, so that a crash loses none.
"""

import json
import sys
from pathlib import Path
from typing import Any

from kvtier_bench import targets
from kvtier_bench.gpu import COPY_PARTS, start
from kvtier_bench.gpu.parts import Fact, Findings, Profile, Setup, Sizes, row_json
from kvtier_bench.gpu.profiles import device_profile, python_profile

_REPEATS = 9


def _conversation(setup: Setup) -> Findings:
    # The other parts must run even if transformers can't be imported.
    from kvtier_bench.gpu import conversation

    return conversation.run(setup)


PARTS = {**COPY_PARTS, "start": start.run, "conversation": _conversation}


def main(sizes: Sizes, repeats: int, device: str) -> None:
    part, events = sys.argv[1], Path(sys.argv[2])

    def emit(**event: Any) -> None:
        with events.open("a") as file:
            print(json.dumps(event), file=file)

    for found in PARTS[part](Setup(sizes, repeats, events.parent, device)):
        if isinstance(found, Fact):
            emit(kind="fact", **found._asdict())
        elif isinstance(found, Profile):
            emit(kind="profile", what=f"{found.name}, in Python", text=python_profile(found.work))
            text = device_profile(found.work, events.with_name(f"{found.name}.trace.json"))
            emit(kind="profile", what=f"{found.name}, on the GPU", text=text)
        else:
            row = row_json(part, found)
            emit(kind="figure", cells=targets.table([row], "").rows[0], **row)


if __name__ == "__main__":
    main(Sizes(), _REPEATS, "cuda:0")
