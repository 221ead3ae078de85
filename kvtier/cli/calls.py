"""How a command of kvtier-admin calls the daemon, and shows its answer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Annotated, NamedTuple, TypeVar

import typer
from google.protobuf.message import Message

from kvtier.cli.output import print_json
from kvtier.wire.address import find_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.security.credentials import Credentials

Response = TypeVar("Response", bound=Message)
Shown = TypeVar("Shown")

QUICK_SECONDS = 10.0
SLOW_SECONDS = 3600.0

SessionId = Annotated[str, typer.Argument(metavar="ID", help="The session's id.")]


class AdminOptions(NamedTuple):
    address: str | None
    tenant: str
    timeout: float | None
    as_json: bool
    credentials: Callable[[], Credentials]
    is_tenant_blank: bool
    """Whether --tenant was given, but empty, as it is by a variable that is not set."""


def call(
    context: typer.Context, request: Message, response: type[Response], seconds: float
) -> Response:
    with connect(context, seconds) as (channel, deadline):
        return channel.call(request, response, deadline)


@contextlib.contextmanager
def connect(context: typer.Context, seconds: float) -> Iterator[tuple[Channel, Deadline]]:
    """`seconds` holds unless --timeout is given."""
    options: AdminOptions = context.obj
    channel = Channel(find_address(options.address), options.credentials())
    with contextlib.closing(channel):
        yield channel, Deadline.after(seconds if options.timeout is None else options.timeout)


def refuse_blank_tenant(context: typer.Context) -> None:
    """For commands that would otherwise destroy, or hand out, the sessions of other tenants."""
    if context.obj.is_tenant_blank:
        context.fail("--tenant is empty. Name the tenant, or leave the flag out.")


def show_as(
    context: typer.Context, as_json: bool, response: Shown, report: Callable[[Shown], None]
) -> None:
    (print_json if as_json or context.obj.as_json else report)(response)
