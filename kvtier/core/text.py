"""Other people's text: decoded, read within bounds, and made safe to show."""

import io
import json
from collections.abc import Iterator
from typing import IO, Any


def open_text(file: io.BufferedIOBase, errors: str = "strict") -> io.TextIOWrapper:
    """Streams UTF-8, 16 or 32, with or without a byte order mark. Closing it closes `file`.

    No code page is ever guessed, so reading raises `UnicodeError` in place of a wrong character.
    """
    # A pipe's own `peek` may give a single byte. A reader on top of it waits for more.
    whole = io.BufferedReader(file)
    return io.TextIOWrapper(whole, json.detect_encoding(whole.peek(4)[:4]), errors)


def decode_text(data: bytes) -> str:
    return open_text(io.BytesIO(data)).read()


def bounded_lines(file: IO[str], max_characters: int) -> Iterator[str]:
    """Raises `ValueError` at a longer line, of which a small gzipped file can hold gigabytes."""
    while line := file.readline(max_characters + 1):
        if len(line) > max_characters:
            raise ValueError(f"it has more than {max_characters} characters, which is the limit")
        yield line


def json_object(line: str, advice: str) -> dict[str, Any]:
    """Raises `ValueError`. `advice` says what the line should be."""
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno}); {advice}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except ValueError:
        raise ValueError("a number has too many digits") from None
    if not isinstance(row, dict):
        raise ValueError(f"expected one JSON object on each line, not {line.strip()[:40]!r}")
    return row


def printable(text: str) -> str:
    """A session id is anyone's text, and must not steer a terminal, forge a line or reverse one."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
