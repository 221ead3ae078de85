"""The command `kvtier-admin verify`."""

import contextlib
from collections.abc import Callable, Iterator

import typer
from rich import progress as bars
from rich.console import Console

from kvtier.cli import reports
from kvtier.cli.calls import connect, show_as
from kvtier.cli.output import Json
from kvtier.cli.progress import Progress
from kvtier.core.units import format_size
from kvtier.wire.v1 import admin_pb2 as pb

# A large drive takes hours to read, and more beside restores.
_TIMEOUT_SECONDS = 86_400.0

_Update = pb.VerifyWithProgressResponse


def verify(context: typer.Context, as_json: Json = False) -> None:
    """Read back all that is stored, and drop damaged chunks. Exits 1 if anything is wrong.

    It reads all drives at once, leaves the host tier alone, and pauses for four fifths of the time
    while restores read the disk. It also checks the counts of chunks and bytes, and up to 4,096
    chunks the whole index, and names any check that it had to skip. It writes a damaged key file
    again from memory. Ctrl-C ends it.
    """
    with connect(context, _TIMEOUT_SECONDS) as (channel, deadline):
        result = channel.download(pb.VerifyWithProgressRequest(), _follow, deadline)
    show_as(context, as_json, result, reports.show_findings)
    raise typer.Exit(int(result.problem_count > 0))


def _follow(replies: Iterator[bytes]) -> pb.VerifyResponse:
    console = Console(stderr=True)
    with _bars(console) if console.is_terminal else _lines() as show:
        for update in map(_Update.FromString, replies):
            show(update)
    return update.result


@contextlib.contextmanager
def _bars(console: Console) -> Iterator[Callable[[_Update], None]]:
    columns = "{task.description}", bars.BarColumn(), bars.MofNCompleteColumn()
    with bars.Progress(
        *columns, bars.TimeRemainingColumn(), "{task.fields[read]}", console=console, transient=True
    ) as shown:
        sessions = shown.add_task("histories", total=None, read="")
        chunks = shown.add_task("chunks", total=None, read="")

        def show(update: _Update) -> None:
            read = format_size(update.read_bytes)
            shown.update(chunks, completed=update.chunks, total=update.total_chunks, read=read)
            shown.update(sessions, completed=update.sessions, total=update.total_sessions)

        yield show


@contextlib.contextmanager
def _lines() -> Iterator[Callable[[_Update], None]]:
    say = Progress()
    yield lambda update: say(
        f"Read {update.sessions:,} of {update.total_sessions:,} histories, "
        f"and {update.chunks:,} of {update.total_chunks:,} chunks."
    )
