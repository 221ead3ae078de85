"""What a check has found."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from kvtier.core.errors import Error

Result = Literal["ok", "warn", "fail", "skip"]
"""With "warn" kvtier works, but slower or less safely than it could."""
Outcomes = Iterator[tuple[Result, str]]
"""A check yields these. Each text that is no "ok" says what to change."""


class Finding(NamedTuple):
    check: str
    result: Result
    text: str


def run_check(name: str, outcomes: Outcomes) -> Iterator[Finding]:
    try:
        for result, text in outcomes:
            yield Finding(name, result, text)
    except (Error, OSError) as error:
        yield Finding(name, "fail", str(error))
