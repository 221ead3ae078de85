"""The commands `export` and `import`."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from kvtier.cli import reports
from kvtier.cli.backup import jsonl
from kvtier.cli.backup.files import is_stdout, replaced_file
from kvtier.cli.calls import SLOW_SECONDS, call, refuse_blank_tenant, show_as
from kvtier.cli.output import Json, printable
from kvtier.cli.progress import Progress, say
from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import check_name
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier.wire.v1.backup_pb2 import StoredHistory

_PARTIAL = ".partial"

app = typer.Typer()


@app.command()
def export(
    context: typer.Context,
    file: Annotated[
        str, typer.Argument(help="JSON lines; gzipped if it ends in .gz. - is standard output.")
    ],
    local: Annotated[bool, typer.Option("--local", help="Leave out what only S3 has.")] = False,
    as_json: Json = False,
) -> None:
    """Back up the histories of all tenants, or of --tenant. Exits 1 if any is damaged.

    It includes branches and the histories that only S3 has, but no KV. It runs beside traffic, so
    each history is whole, but the file is not of one instant.

    A new file can be read only by its owner. An existing one is replaced once the new one is whole
    and on disk, and keeps its mode and owner. If a history is damaged, it is named and left out,
    the existing file stays, and the new one's name ends in .partial. After a failure, what went
    into a pipe lacks its closing line, so import refuses it.
    """
    refuse_blank_tenant(context)
    problems: list[str] = []
    written = check_name("the file's name", printable(file))

    def suffix() -> str:
        nonlocal written
        # The old file may hold the only sound copy of what is damaged.
        if not problems or not (old := replaced_file(file)) or not old.exists():
            return ""
        written = printable(f"{old}{_PARTIAL}; {file} is left as it is")
        return _PARTIAL

    with _ending_cleanly():
        count = jsonl.write_backup(file, _exported(context, local, problems), suffix)
    is_piped = is_stdout(file)
    where = "standard output" if is_piped else written
    done = "\n".join([*map(printable, problems), f"Exported {count} histories to {where}."])
    with contextlib.redirect_stdout(sys.stderr if is_piped else sys.stdout):
        show_as(context, as_json, {"exported": count, "problems": problems}, lambda _: print(done))
    raise typer.Exit(int(bool(problems)))


@contextlib.contextmanager
def _ending_cleanly() -> Iterator[None]:
    """A job that is stopped must leave no hidden draft, with conversations in it, behind."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _exported(context: typer.Context, local: bool, problems: list[str]) -> Iterator[StoredHistory]:
    seen: set[tuple[str, str]] = set()
    request = pb.ExportHistoriesRequest(local_only=local)
    while True:
        page = call(context, request, pb.ExportHistoriesResponse, SLOW_SECONDS)
        problems.extend(page.problems)
        for stored in page.histories:
            name = (stored.tenant, stored.id)
            if context.obj.tenant in ("", stored.tenant) and (stored.is_branch or name not in seen):
                seen.update([] if stored.is_branch else [name])
                yield stored
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


@app.command("import")
def import_(
    context: typer.Context,
    file: Annotated[str, typer.Argument(help="What `export` wrote. - is standard input.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Also over newer histories, and deleted sessions.")
    ] = False,
    branches: Annotated[
        bool, typer.Option("--branches", help="Also branches, each as the session ID~branch-HASH.")
    ] = False,
    sessions: Annotated[
        list[str] | None,
        typer.Option("--session", metavar="ID", help="Only this session. It can be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Restore histories from a backup. Exits 1 if a session is left with other tokens.

    It checks the whole backup before it changes anything, and holds a pipe's contents in TMPDIR
    meanwhile. It can be repeated, and can run beside traffic, since it undoes no save and no
    delete.

    It imports a session that does not exist, that is as an earlier backup left it, or that is an
    older and shorter state of the backup's. It leaves one that has grown, has newer metadata or was
    deleted after the backup. It also leaves, lists and exits 1 for one that is shorter but newer,
    diverges, is damaged or changes meanwhile. Only the daemon that imported a history knows that it
    came from a backup, so give a series of backups to one daemon, or the newest first.

    A daemon knows of the deletes in its data folder and its bucket. If both are lost, repeat the
    deletes since the backup. Past a million deletes, any session that was last used before the
    oldest one on record counts as deleted.
    """
    refuse_blank_tenant(context)
    ids = {check_name("--session", one) for one in sessions or ()}
    absent = set(ids)

    def wanted() -> Iterator[StoredHistory]:
        for stored in jsonl.read_checked(file):
            if context.obj.tenant in ("", stored.tenant) and (branches or not stored.is_branch):
                names = {stored.id, jsonl.as_session(stored).id}
                if not ids or ids & names:
                    absent.difference_update(names)
                    yield stored

    total, progress = pb.ImportHistoriesResponse(), Progress()
    try:
        for batch in jsonl.batches(_unambiguous(list(wanted())) if ids else wanted()):
            request = pb.ImportHistoriesRequest(histories=batch, replace=replace)
            response = call(context, request, pb.ImportHistoriesResponse, SLOW_SECONDS)
            total.imported += response.imported
            total.unchanged += response.unchanged
            total.conflicts.extend(response.conflicts)
            total.left.extend(response.left)
            progress(f"Imported {total.imported:,} so far; {total.unchanged:,} were there already.")
    except BaseException:
        if total.imported:
            say(f"Stopped after {total.imported:,} histories. Run it again to finish.")
        raise
    show_as(context, as_json, total, reports.show_import)
    if absent:
        raise InvalidArgument(f"the backup has no session {', '.join(map(repr, sorted(absent)))}")
    raise typer.Exit(int(bool(total.conflicts)))


def _unambiguous(histories: list[StoredHistory]) -> list[StoredHistory]:
    """Tenants choose their own ids, and undoing one's delete must not undo another's saves."""
    tenants: dict[str, str] = {}
    for stored in histories:
        session_id = stored.branch_of or stored.id
        if (first := tenants.setdefault(session_id, stored.tenant)) != stored.tenant:
            raise InvalidArgument(
                f"the tenants {first!r} and {stored.tenant!r} both have a session {session_id!r} "
                "in the backup, so nothing was imported; choose one with --tenant"
            )
    return histories
