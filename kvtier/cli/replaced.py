"""The commands `replaced` and `recover`, for the histories that saves have replaced."""

from typing import Annotated

import typer

from kvtier.cli import reports
from kvtier.cli.backup import jsonl
from kvtier.cli.calls import QUICK_SECONDS, SLOW_SECONDS, SessionId, call, show_as
from kvtier.cli.output import Json, print_json
from kvtier.core.limits import check_name
from kvtier.wire.v1 import admin_pb2 as pb

_VERSION = typer.Argument(metavar="VERSION", min=1, max=2**64 - 1, help="One that is listed.")

app = typer.Typer()


@app.command()
def replaced(
    context: typer.Context,
    session_id: SessionId,
    version: Annotated[int | None, _VERSION] = None,
    as_json: Json = False,
) -> None:
    """List the histories of a session that saves have replaced, or print one as JSON.

    They are kept for replaced_ttl, on the daemon that saw the replacement, and are in neither the
    bucket nor a backup. Where daemons share a bucket, ask each.
    """
    name = {"tenant": context.obj.tenant, "session": check_name("session id", session_id)}
    if version is None:
        listing = call(
            context, pb.ListReplacedRequest(**name), pb.ListReplacedResponse, QUICK_SECONDS
        )
        show_as(context, as_json, listing, reports.show_replaced)
    else:
        request = pb.ReadReplacedRequest(**name, version=version)
        found = call(context, request, pb.ReadReplacedResponse, QUICK_SECONDS).history
        row = jsonl.encode(found)
        print_json(
            {key: row[key] for key in ("version", "tokenizer", "media", "metadata", "tokens")}
        )


@app.command()
def recover(
    context: typer.Context,
    session_id: SessionId,
    version: Annotated[int, _VERSION],
    as_json: Json = False,
) -> None:
    """Put a replaced history back. The one that it replaces is kept in turn."""
    request = pb.RecoverReplacedRequest(
        tenant=context.obj.tenant, session=check_name("session id", session_id), version=version
    )
    response = call(context, request, pb.RecoverReplacedResponse, SLOW_SECONDS)
    show_as(context, as_json, response, reports.show_recovered)
