"""The command `delete`: some sessions, those with a prefix or of a user, or a whole tenant."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Annotated

import typer

from kvtier.cli.calls import SLOW_SECONDS, call, refuse_blank_tenant, show_as
from kvtier.cli.output import Json, printable
from kvtier.cli.progress import Progress, say
from kvtier.core.errors import SessionNotFound
from kvtier.core.limits import check_name
from kvtier.wire.v1 import admin_pb2 as pb

_AT_ONCE = 16


@dataclass
class _DeleteTotals:
    dry_run: bool
    tenant: str = ""
    sessions: int = 0
    chunks: int = 0
    """Those that were left of a whole tenant after its sessions; in a dry run, all of them."""
    ids: list[str] = field(default_factory=list)
    """Only of a dry run."""
    problems: list[str] = field(default_factory=list)


def delete(
    context: typer.Context,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="ID", help="The sessions' ids.")
    ] = None,
    prefixes: Annotated[
        list[str] | None,
        typer.Option("--prefix", metavar="TEXT", help="Every session whose id starts with this."),
    ] = None,
    users: Annotated[
        list[str] | None,
        typer.Option(
            "--user", metavar="NAME", help="Every session whose requests named this user."
        ),
    ] = None,
    is_all: Annotated[
        bool, typer.Option("--all", help="Every session and all KV of --tenant.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask before deleting many.")] = False,
    as_json: Json = False,
) -> None:
    """Forget sessions' KV and histories, in every tier.

    A delete takes a session's history, its branches and replaced histories, the gateway's stored
    responses, and the KV that no other session shares. With several ids, it deletes those that
    exist, and exits 1 if any does not.

    --prefix and --all take this daemon's sessions and then those that only the bucket has, for
    which they read the head of every session there. On a terminal they ask first, and anywhere else
    they need --yes. If one fails, run it again. A session that is made meanwhile, or that another
    daemon has yet to upload, may be missed, so stop the traffic first. Daemons that share no bucket
    each need the command.

    --all needs --tenant, even for default. It also removes the tenant's KV that belongs to no
    session, as other daemons on the bucket do at their next poll. Objects of a model that no daemon
    remembers are never read again, but stay in the bucket until kv_ttl or the quota removes them.
    """
    if bool(ids) + len(prefixes or ()) + len(users or ()) + is_all != 1:
        context.fail("Give session ids, or one --prefix, or one --user, or --all.")
    if is_all and not context.obj.tenant:
        context.fail("Name the tenant: kvtier-admin --tenant NAME delete --all")
    refuse_blank_tenant(context)
    if ids:
        return _delete_named(context, ids, dry_run, as_json)
    if prefixes == [""]:
        context.fail("--prefix is empty. For every session of a tenant, use --all.")
    wanted = pb.DeleteSessionsRequest(tenant=context.obj.tenant)
    if prefixes:
        wanted.prefix = check_name("--prefix", prefixes[0])
    elif users:
        wanted.user = check_name("--user", users[0])
    else:
        wanted.all = True
    if not dry_run and not yes:
        if not sys.stdin.isatty():
            context.fail("Nothing was deleted: add --yes to go ahead, or --dry-run for a list.")
        found = _delete_many(context, wanted, dry_run=True)
        question = f"Delete {_describe(found, wanted)}? It can't be undone."
        if found.sessions or is_all:
            typer.confirm(question, abort=True, err=True)
    totals = _delete_many(context, wanted, dry_run)
    done = f"{'Would delete' if dry_run else 'Deleted'} {_describe(totals, wanted)}."
    lines = [*totals.ids, *(f"Left as it is: {problem}." for problem in totals.problems), done]
    show_as(context, as_json, asdict(totals), lambda _: print("\n".join(map(printable, lines))))
    raise typer.Exit(int(bool(totals.problems)))


def _delete_named(context: typer.Context, given: list[str], dry_run: bool, as_json: bool) -> None:
    ids = list(dict.fromkeys(check_name("session id", one) for one in given))
    existed: dict[str, bool] = {}
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        answers = threads.map(partial(_exists if dry_run else _delete_one, context), ids)
        for session_id, is_there in zip(ids, answers, strict=True):
            existed[session_id] = is_there
            if is_there and not (as_json or context.obj.as_json):
                print(f"{'Would delete' if dry_run else 'Deleted'} {session_id!r}.")
    found, missing = [one for one in ids if existed[one]], [one for one in ids if not existed[one]]
    if found:
        report = {"existed": not missing, "dry_run": dry_run, "ids": found, "missing": missing}
        show_as(context, as_json, report, lambda _: None)
    if missing:
        raise SessionNotFound(f"no history is stored for session {', '.join(map(repr, missing))}")


def _delete_one(context: typer.Context, session_id: str) -> bool:
    request = pb.ForgetSessionRequest(tenant=context.obj.tenant, session=session_id, history=True)
    return call(context, request, pb.ForgetSessionResponse, SLOW_SECONDS).existed


def _exists(context: typer.Context, session_id: str) -> bool:
    request = pb.ShowSessionRequest(tenant=context.obj.tenant, session=session_id)
    try:
        call(context, request, pb.SessionDetail, SLOW_SECONDS)
    except SessionNotFound:
        return False
    return True


def _delete_many(
    context: typer.Context, wanted: pb.DeleteSessionsRequest, dry_run: bool
) -> _DeleteTotals:
    totals = _DeleteTotals(dry_run)
    try:
        _delete_sessions(context, wanted, totals)
        if wanted.all:
            if not dry_run:
                say(f"Deleted {totals.sessions:,} sessions; removing the tenant's other KV.")
            request = pb.DropTenantRequest(tenant=totals.tenant, dry_run=dry_run)
            totals.chunks = call(context, request, pb.DropTenantResponse, SLOW_SECONDS).chunks
    except BaseException:
        if not dry_run and totals.tenant:
            say(f"Stopped after {totals.sessions:,} sessions. Run it again to finish.")
        raise
    return totals


def _delete_sessions(
    context: typer.Context, wanted: pb.DeleteSessionsRequest, totals: _DeleteTotals
) -> None:
    request = pb.DeleteSessionsRequest(dry_run=totals.dry_run)
    request.MergeFrom(wanted)
    searched, progress = 0, Progress()
    while True:
        page = call(context, request, pb.DeleteSessionsResponse, SLOW_SECONDS)
        totals.tenant = page.tenant
        totals.sessions += len(page.ids)
        totals.ids += page.ids if totals.dry_run else ()
        totals.problems += page.problems
        searched += page.searched
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token
        in_bucket = f"; searched {searched:,} in S3" if searched else ""
        verb = "Found" if totals.dry_run else "Deleted"
        progress(f"{verb} {totals.sessions:,} sessions so far{in_bucket}.")


def _describe(totals: _DeleteTotals, wanted: pb.DeleteSessionsRequest) -> str:
    whose = f"{totals.sessions:,} sessions of tenant {totals.tenant!r}"
    if wanted.prefix:
        return f"{whose} whose ids start with {wanted.prefix!r}"
    if wanted.user:
        return f"{whose} and user {wanted.user!r}"
    return f"{whose}, and {totals.chunks:,} {'' if totals.dry_run else 'more '}chunks of its KV"
