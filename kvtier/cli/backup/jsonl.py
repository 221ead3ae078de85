"""The backup file: JSON lines, a header and then one history each (docs/internals/formats.md)."""

import base64
import contextlib
import gzip
import io
import json
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from kvtier.cli.backup.files import STANDARD, open_input, open_output
from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import (
    MAX_IMPORTED_VERSION,
    MAX_MEDIA,
    MAX_NAME_CHARACTERS,
    MAX_TOKENS,
    MAX_UNIX_TIME,
    check_count,
    check_metadata,
    check_name,
    check_number,
    check_tenant,
)
from kvtier.core.media import check_media
from kvtier.core.prompt import TOKEN_BYTES
from kvtier.core.text import bounded_lines, json_object, open_text
from kvtier.memory.tokens import pack_tokens, unpack_tokens
from kvtier.wire.messages import encode_media
from kvtier.wire.v1.backup_pb2 import StoredHistory

FORMAT = "kvtier-histories"
FORMAT_VERSION = 1
_BATCH_HISTORIES = 128
_BATCH_BYTES = 2**20
# Holds a history that is at every limit at once.
MAX_LINE_CHARACTERS = 2**28
_OTHER_MARKS = 4 * MAX_NAME_CHARACTERS


def write_backup(
    name: str | Path, histories: Iterable[StoredHistory], suffix: Callable[[], str] = str
) -> int:
    """Returns how many it wrote. An earlier file stays as it is unless all goes well.

    At the end, `suffix` may give a plain file another name.
    """
    count = 0
    try:
        with open_output(name, suffix) as file, contextlib.ExitStack() as layers:
            write = file.write
            if str(name).endswith(".gz"):
                write = layers.enter_context(gzip.GzipFile("", "wb", 3, file)).write
            write(_line({"format": FORMAT, "version": FORMAT_VERSION}))
            for stored in histories:
                write(_line(encode(stored)))
                count += 1
            write(_line({"histories": count}))
    except OSError as error:
        raise InvalidArgument(f"can't write {name}: {error.strerror}") from None
    return count


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, separators=(",", ":")).encode() + b"\n"


def encode(stored: StoredHistory) -> dict[str, Any]:
    return {
        "tenant": stored.tenant,
        "id": stored.id,
        "version": stored.version,
        "branch": stored.is_branch,
        "tokenizer": stored.tokenizer,
        "created_at": stored.created_at,
        "used_at": stored.used_at,
        "media": [[item.start, item.end, item.hash.hex()] for item in stored.media],
        "metadata": base64.b64encode(stored.metadata).decode(),
        "tokens": unpack_tokens(stored.ids),
    }


def _row(line: str) -> dict[str, Any]:
    # Once parsed, an item takes many times its text, so they are counted first.
    if line.count("[") + line.count("{") > MAX_MEDIA + _OTHER_MARKS:
        raise ValueError(f"it has more lists than the limit of {MAX_MEDIA} media allows")
    if line.count(",") > MAX_TOKENS + 3 * MAX_MEDIA + _OTHER_MARKS:
        raise ValueError(f"it has more items than the limit of {MAX_TOKENS} tokens allows")
    return json_object(line, "a backup has one JSON object on each line")


def _media(items: Any) -> list[tuple[Any, Any, bytes]]:
    try:
        return [(start, end, bytes.fromhex(name)) for start, end, name in items]
    except (TypeError, ValueError):
        raise ValueError('media must be a list of [start, end, "hash in hex"]') from None


def _metadata(text: Any) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (TypeError, ValueError):
        raise ValueError("metadata must be a string in base64") from None


def _time(row: dict[str, Any], name: str) -> float:
    """0 where the row has none."""
    value = row.get(name)
    return (
        0.0
        if value is None
        else check_number(f"{name}, in Unix seconds,", value, high=MAX_UNIX_TIME)
    )


def _decode(row: dict[str, Any]) -> StoredHistory:
    for name in ("tenant", "id", "tokenizer", "tokens"):
        if row[name] is None:
            raise ValueError(f"{name} must not be null")
    ids, media = pack_tokens(row["tokens"]), _media(row.get("media", ()))
    if not isinstance(is_branch := row.get("branch", False), bool):
        raise ValueError(f"branch must be true or false, not {is_branch!r:.80}")
    return StoredHistory(
        tenant=check_tenant(row["tenant"]),
        id=check_name("session id", row["id"]),
        version=check_count("version", row.get("version", 1), 1, MAX_IMPORTED_VERSION),
        is_branch=is_branch,
        tokenizer=check_name("tokenizer", row["tokenizer"]),
        ids=ids,
        media=encode_media(check_media(media, len(ids) // TOKEN_BYTES)),
        metadata=check_metadata(_metadata(row.get("metadata", ""))),
        created_at=_time(row, "created_at"),
        used_at=_time(row, "used_at"),
    )


@contextlib.contextmanager
def _as_text(raw: io.BufferedReader) -> Iterator[IO[str]]:
    """Leaves `raw` open, for a second pass."""
    # A pipe may give one byte at first, and no JSON starts with this one.
    is_gzip = raw.peek(1).startswith(b"\x1f")
    text = open_text(gzip.GzipFile(fileobj=raw) if is_gzip else raw)
    try:
        yield text
    finally:
        if not raw.closed:
            cast(io.BufferedReader, text.detach()).detach()


@contextlib.contextmanager
def _opened(name: str | Path) -> Iterator[io.BufferedReader]:
    try:
        raw = open_input(name)
    except OSError as error:
        raise InvalidArgument(f"can't read {name}: {error.strerror}") from None
    with raw:
        yield raw


def read_backup(name: str | Path) -> Iterator[StoredHistory]:
    """Raises `InvalidArgument` with the line at fault, at the latest after the last history."""
    with _opened(name) as raw:
        yield from _read(raw, name)


def read_checked(name: str | Path) -> Iterator[StoredHistory]:
    """As `read_backup`, but the first history comes only once all of them have been checked."""
    with _opened(name) as raw:
        if not raw.seekable():
            yield from _spooled(_read(raw, name))
            return
        start = raw.tell()
        for _ in _read(raw, name):
            pass
        raw.seek(start)
        yield from _read(raw, name)


def _spooled(histories: Iterable[StoredHistory]) -> Iterator[StoredHistory]:
    """A pipe can be read only once, so all of it goes through a private file with no name."""
    try:
        with tempfile.TemporaryFile() as spool:
            for stored in histories:
                data = stored.SerializeToString()
                spool.write(len(data).to_bytes(8) + data)
            spool.seek(0)
            while size := spool.read(8):
                yield StoredHistory.FromString(spool.read(int.from_bytes(size)))
    except OSError as error:
        raise InvalidArgument(
            f"can't keep the backup in a temporary file while it is checked: {error.strerror}; "
            "set TMPDIR to a folder with room for it, or import a file"
        ) from None


def _read(raw: io.BufferedReader, name: str | Path) -> Iterator[StoredHistory]:
    where = "standard input" if name == STANDARD else name
    number, count, state = 1, 0, "header"
    try:
        with _as_text(raw) as file:
            for line in bounded_lines(file, MAX_LINE_CHARACTERS):
                if not line.isspace():
                    # Files that were joined end to end have a BOM in the middle.
                    row = _row(line.removeprefix("\ufeff"))
                    if state != "histories":
                        _check_header(row, is_first=state == "header")
                        count, state = 0, "histories"
                    elif "histories" in row and "id" not in row:
                        _check_end(row, count)
                        state = "end"
                    elif "format" in row and "id" not in row:
                        raise ValueError("a backup starts here, so the one before is cut short")
                    else:
                        yield _decode(row)
                        count += 1
                number += 1
    except KeyError as error:
        raise InvalidArgument(f"{where}, line {number}: the field {error} is missing") from None
    except UnicodeError:
        raise InvalidArgument(f"{where} is damaged, or is not UTF-8 text") from None
    except ValueError as error:
        raise InvalidArgument(f"{where}, line {number}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidArgument(f"can't read {where}: {error}") from None
    if state == "header":
        raise InvalidArgument(f"{where} is empty")
    if state != "end":
        raise InvalidArgument(f"{where} is cut short: its closing line is missing")


def _check_end(row: dict[str, Any], count: int) -> None:
    if (stated := check_count("the count of histories", row["histories"])) != count:
        raise ValueError(
            f"the closing line counts {stated} histories, but {count} come before it; "
            "if you added or removed lines on purpose, correct the count"
        )


def _check_header(row: dict[str, Any], is_first: bool) -> None:
    if row.get("format") != FORMAT and not is_first:
        raise ValueError("only another whole backup may follow the closing line")
    if row.get("format") != FORMAT:
        raise ValueError("this is not a file that `kvtier-admin export` wrote")
    if check_count("version", row["version"], 1) > FORMAT_VERSION:
        raise ValueError(
            f"it has format {row['version']}, and this kvtier reads up to {FORMAT_VERSION}; "
            "upgrade kvtier"
        )


def as_session(stored: StoredHistory) -> StoredHistory:
    """A branch gets an id of its own, the same at each import."""
    if stored.is_branch:
        suffix = f"~branch-{zlib.crc32(stored.ids + stored.metadata):08x}"
        stored.branch_of = stored.id
        stored.id = stored.id[: MAX_NAME_CHARACTERS - len(suffix)] + suffix
    return stored


def batches(histories: Iterable[StoredHistory]) -> Iterator[list[StoredHistory]]:
    batch: list[StoredHistory] = []
    size_bytes = 0
    for stored in histories:
        batch.append(stored)
        size_bytes += stored.ByteSize()
        if len(batch) == _BATCH_HISTORIES or size_bytes > _BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch
