"""Opens the text files that users bring, however they were saved."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from kvtier.core.errors import InvalidArgument
from kvtier.core.text import bounded_lines, open_text

MAX_LINE_CHARACTERS = 2**25


class TraceError(InvalidArgument):
    """The file can't be read. The message names it, and the line."""


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of a plain or gzipped file in UTF-8, 16 or 32, counted from 1."""
    line = 0
    try:
        with path.open("rb") as file:
            data = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            head = data.peek(4)[:4]
            if head in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"):
                raise TraceError(
                    f"{path} is a workbook, an archive or a Parquet file; export it as text"
                )
            # Excel saves CSV in a code page. Its letters are kept as bytes, so ids stay distinct.
            text = open_text(data, errors="surrogateescape")
            for line, row in enumerate(bounded_lines(text, MAX_LINE_CHARACTERS), start=1):
                # Files that were joined end to end have a BOM in the middle.
                yield line, row.replace("\ufeff", "").replace("\x1a", "")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TraceError(f"{path}, line {line + 1}: the gzip data is damaged: {error}") from None
    except UnicodeDecodeError as error:
        raise TraceError(f"{path} is {error.encoding} text that is damaged or cut short") from None
    except TraceError:
        raise
    except ValueError as error:
        raise TraceError(f"{path}, line {line + 1}: {error}") from None
    except OSError as error:
        raise TraceError(f"can't read {path}: {error.strerror or error}") from None
