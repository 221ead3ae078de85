"""The kvtier-admin command."""

import sys
from typing import Annotated

import typer

from kvtier.cli import capacity, fleet, replaced, reports, requests, top
from kvtier.cli.backup import commands as backup_commands
from kvtier.cli.calls import QUICK_SECONDS, SLOW_SECONDS, AdminOptions, SessionId, call, show_as
from kvtier.cli.delete import delete
from kvtier.cli.flags import time_flag
from kvtier.cli.output import Json, printable
from kvtier.cli.planning import calibrate, plan
from kvtier.cli.planning.simulate import simulate
from kvtier.cli.verify import verify
from kvtier.core.errors import Error, SessionNotFound
from kvtier.core.limits import check_name
from kvtier.wire.security.credentials import find_credentials
from kvtier.wire.v1 import admin_pb2 as pb

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _admin(
    context: typer.Context,
    address: Annotated[
        str | None, typer.Option(help="Else KVTIER_ADDRESS; else where `kvtier serve` listens.")
    ] = None,
    tenant: Annotated[str | None, typer.Option(help="Whose sessions are meant.")] = None,
    timeout: Annotated[
        float | None, time_flag(None, "Default: 10s, or 1h for bulk work.", low=0)
    ] = None,
    token: Annotated[
        str | None, typer.Option(help="An admin's. Prefer KVTIER_TOKEN, which `ps` does not show.")
    ] = None,
    tls_ca: Annotated[
        str | None, typer.Option(metavar="FILE", help="Use TLS, and trust this authority.")
    ] = None,
    tls_client_cert: Annotated[
        str | None, typer.Option(metavar="FILE", help="For mutual TLS.")
    ] = None,
    tls_client_key: Annotated[
        str | None, typer.Option(metavar="FILE", help="The client certificate's key.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Inspect and manage a kvtier daemon."""
    context.obj = AdminOptions(
        address,
        check_name("tenant", tenant or "", may_be_empty=True),
        timeout,
        as_json,
        lambda: find_credentials(token, tls_ca, tls_client_cert, tls_client_key),
        is_tenant_blank=tenant == "",
    )


@app.command()
def status(context: typer.Context, as_json: Json = False) -> None:
    """Show the tiers, leases and counters. Exits 0 once the daemon is serving."""
    response = call(context, pb.GetStatusRequest(), pb.Status, QUICK_SECONDS)
    show_as(context, as_json, response, reports.show_status)


@app.command()
def sessions(
    context: typer.Context,
    prefix: Annotated[str, typer.Option(help="Only ids that start with this.")] = "",
    model: Annotated[str, typer.Option(help="Only those that this model saved KV for.")] = "",
    user: Annotated[str, typer.Option(help="Only those whose requests named this user.")] = "",
    idle: Annotated[float, time_flag(None, "Only those idle this long.", 0, 1e12)] = 0,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="Sessions on a page.")] = 100,
    page_token: Annotated[str, typer.Option(help="From the page before.")] = "",
    as_json: Json = False,
) -> None:
    """List sessions in the order of their ids.

    It lists those on this daemon's disk. The commands that take an id also find those that only S3
    has.
    """
    request = pb.ListSessionsRequest(
        tenant=context.obj.tenant,
        prefix=check_name("--prefix", prefix, may_be_empty=True),
        model=check_name("--model", model, may_be_empty=True),
        user=check_name("--user", user, may_be_empty=True),
        idle_seconds=idle,
        page_size=limit,
        page_token=printable(page_token),
    )
    response = call(context, request, pb.ListSessionsResponse, SLOW_SECONDS)
    show_as(context, as_json, response, reports.show_sessions)


@app.command()
def show(context: typer.Context, session_id: SessionId, as_json: Json = False) -> None:
    """Show a session, and where its KV is.

    For a model with recurrent state it lists the snapshots, and says which one a restore would
    reach. A snapshot with no tier has been evicted or lost.
    """
    request = pb.ShowSessionRequest(
        tenant=context.obj.tenant, session=check_name("session id", session_id)
    )
    response = call(context, request, pb.SessionDetail, QUICK_SECONDS)
    show_as(context, as_json, response, reports.show_session)


@app.command()
def move(
    context: typer.Context,
    session_id: SessionId,
    tier: Annotated[str, typer.Argument(metavar="TIER", help="A tier that `status` lists.")],
    as_json: Json = False,
) -> None:
    """Put a session's KV in a tier, and in no faster one.

    A move to the disk is charged to the write budget, but never held back.
    """
    request = pb.MoveSessionRequest(
        tenant=context.obj.tenant,
        session=check_name("session id", session_id),
        tier=check_name("tier", tier),
    )
    response = call(context, request, pb.SessionDetail, SLOW_SECONDS)
    show_as(context, as_json, response, reports.show_session)


@app.command()
def drop(context: typer.Context, session_id: SessionId, as_json: Json = False) -> None:
    """Forget a session's KV, except what other sessions share, and keep its history."""
    request = pb.ForgetSessionRequest(
        tenant=context.obj.tenant, session=check_name("session id", session_id)
    )
    response = call(context, request, pb.ForgetSessionResponse, SLOW_SECONDS)
    if not response.existed:
        raise SessionNotFound(f"no history is stored for session {session_id!r}")
    show_as(context, as_json, response, lambda _: print(f"Dropped the KV of {session_id!r}."))


app.command()(delete)


@app.command()
def invalidate(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The name in its ModelSpec.")],
    as_json: Json = False,
) -> None:
    """Never serve the model's KV stored so far, for any tenant. Histories stay.

    The engines' connectors need this for no update of the weights. It is for a program that writes
    its own ModelSpec and can't change the revision.
    """
    request = pb.InvalidateRequest(model=check_name("model", model))
    response = call(context, request, pb.InvalidateResponse, SLOW_SECONDS)
    caveat = "" if response.known else " No KV was stored under this name; is it spelled right?"
    caveat += " S3 is out of reach, so other daemons will hear later." * response.s3_pending
    done = f"Invalidated {model!r}, and dropped {response.chunks} chunks.{caveat}"
    show_as(context, as_json, response, lambda _: print(done))


@app.command()
def flush(context: typer.Context, as_json: Json = False) -> None:
    """Wait until pending writes to disk and S3 are done, or fail with the reason.

    It spends what is left of the disk's write budget, and no more.
    """
    response = call(context, pb.FlushRequest(), pb.FlushResponse, SLOW_SECONDS)
    show_as(context, as_json, response, lambda _: print("Pending writes are done."))


app.command()(verify)
app.command()(simulate)
for module in (requests, replaced, backup_commands, plan, calibrate, capacity, top, fleet):
    app.add_typer(module.app)


def main() -> None:
    try:
        app()
    except Error as error:
        sys.exit(f"kvtier-admin: {printable(str(error))}")
