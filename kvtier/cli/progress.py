"""How long work says that it goes on: on standard error, so that a result can be piped."""

import sys
import time

_EVERY_SECONDS = 5.0


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Progress:
    """Short work says nothing."""

    def __init__(self) -> None:
        self._said_at = time.monotonic()

    def __call__(self, text: str) -> None:
        if time.monotonic() - self._said_at >= _EVERY_SECONDS:
            self._said_at = time.monotonic()
            say(text)
