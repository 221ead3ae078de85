"""Opens the files that users bring, plain or gzipped."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvtier.core.errors import InvalidArgument
from kvtier.core.text import bounded_lines, open_text

MAX_LINE_CHARACTERS = 2**25


class TraceError(InvalidArgument):
    """The file can't be read. The message names it, and the line."""


class RowError(ValueError):
    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TraceError(f"{path}: the gzip data is damaged: {error}") from None
    except UnicodeDecodeError as error:
        raise TraceError(f"{path} is {error.encoding} text that is damaged or cut short") from None
    except OSError as error:
        raise TraceError(f"can't read {path}: {error.strerror or error}") from None


def as_text(data: io.BufferedIOBase) -> io.TextIOWrapper:
    # Excel saves CSV in a code page. Its letters are kept as bytes, so ids stay distinct.
    return open_text(data, errors="surrogateescape")


def numbered(text: io.TextIOWrapper, first: int = 1) -> Iterator[tuple[int, str]]:
    number = first
    try:
        for line in bounded_lines(text, MAX_LINE_CHARACTERS):
            yield number, without_marks(line)
            number += 1
    except UnicodeError:
        raise
    except ValueError as error:
        raise RowError(number, str(error)) from None


def without_marks(text: str) -> str:
    """Files that were joined end to end have byte order marks, or DOS's end marks, inside."""
    return text.replace("\ufeff", "").replace("\x1a", "")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with opened(path) as data, as_text(data) as text:
            yield from numbered(text)
    except RowError as error:
        raise TraceError(f"{path}, line {error.number}: {error}") from None
