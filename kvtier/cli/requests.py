"""The commands about recent requests and conversations: `requests`, `explain` and `transcript`."""

import contextlib
import sys
import textwrap
from collections.abc import Sequence
from typing import Annotated

import typer

from kvtier.cli import reports
from kvtier.cli.calls import QUICK_SECONDS, SessionId, call, show_as
from kvtier.cli.output import Json, print_json, print_table, printable
from kvtier.cli.tokenizer import Decode, TokenizerFlag, optional_decoder
from kvtier.core.errors import SessionNotFound
from kvtier.core.limits import check_name
from kvtier.core.units import format_duration
from kvtier.memory.tokens import unpack_tokens
from kvtier.server.monitoring.panels import REQUEST_COLUMNS, request_cells
from kvtier.server.monitoring.split import SOURCES, source_name
from kvtier.wire.messages import to_json
from kvtier.wire.v1 import admin_pb2
from kvtier.wire.v1 import requests_pb2 as pb

app = typer.Typer()

_WIDTH = 100


@app.command()
def requests(
    context: typer.Context,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Only this session's.")] = None,
    misses: Annotated[
        bool, typer.Option("--misses", help="Only those that computed most of their prompt.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many to list.")] = 20,
    as_json: Json = False,
) -> None:
    """List recent requests, the newest first, with where their prompt tokens came from."""
    request = pb.ListRequestsRequest(
        tenant=context.obj.tenant,
        session=None if session is None else check_name("--session", session),
        only_misses=misses,
        limit=limit,
    )
    response = call(context, request, pb.ListRequestsResponse, QUICK_SECONDS)
    show_as(context, as_json, response, _show_requests)


def _show_requests(listing: pb.ListRequestsResponse) -> None:
    if not listing.requests:
        print("No such request of this tenant is remembered. --tenant names another.")
        return
    rows = ([one.id, one.session or "-", *request_cells(one)] for one in listing.requests)
    print_table(["request", "session", *REQUEST_COLUMNS], rows)
    print("\n`explain --request ID` says why one missed.")


@app.command()
def explain(
    context: typer.Context,
    session_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="The session's id.")
    ] = None,
    request_id: Annotated[
        str | None,
        typer.Option(
            "--request", metavar="ID", help="The id in the engine's reply, or one from `requests`."
        ),
    ] = None,
    tokenizer: TokenizerFlag = None,
    as_json: Json = False,
) -> None:
    """Say why a recent request did not hit: the one named, a session's last, or the very last.

    For a session, it also shows the chance of returning, what each way to restore costs, and what
    happens to its KV next.
    """
    tenant, session, missed = context.obj.tenant, None, None
    request = pb.ExplainRequestRequest(
        tenant=tenant,
        id="" if request_id is None else check_name("--request", request_id),
        session=None if session_id is None else check_name("session id", session_id),
    )
    if session_id is None or request_id is not None:
        found = call(context, request, pb.ExplainRequestResponse, QUICK_SECONDS)
        show_as(context, as_json, found, lambda _: _show_causes(found, tokenizer))
        return
    with contextlib.suppress(SessionNotFound):
        missed = call(context, request, pb.ExplainRequestResponse, QUICK_SECONDS)
    # A session's first request, or one after its delete, may have left no history.
    with contextlib.suppress(*[SessionNotFound] * (missed is not None)):
        asked = admin_pb2.ExplainSessionRequest(tenant=tenant, session=session_id)
        session = call(context, asked, admin_pb2.ExplainSessionResponse, QUICK_SECONDS)
    if as_json or context.obj.as_json:
        print_json((to_json(session) if session else {}) | {"last_request": missed})
        return
    if missed is not None:
        _show_causes(missed, tokenizer)
    if session is not None:
        print("\n" * (missed is not None), end="")
        reports.show_explanation(session)


def _show_causes(found: pb.ExplainRequestResponse, tokenizer: str | None) -> None:
    request, sources = found.request, found.request.sources
    session = f" of session {request.session!r}" if request.HasField("session") else ""
    ago = format_duration(request.age_seconds)
    print(printable(f"Request {request.id}{session}, to {request.model}, {ago} ago"))
    parts = [f"{sources[one]:,} {_from(one)}" for one in SOURCES if one in sources]
    print(f"{request.prompt_tokens:,} prompt tokens: {', '.join(parts)}.")
    for cause in found.causes:
        span = f"Tokens {cause.start:,} to {cause.end - 1:,}"
        span = f"Token {cause.start:,}" if cause.end - cause.start == 1 else span
        print(f"\n{span}: {cause.reason}")
        text = textwrap.fill(printable(cause.text), _WIDTH, break_on_hyphens=False)
        print(textwrap.indent(text, "  "))
        for one in cause.differences:
            if one.earlier or one.now:
                print(printable(f"    {one.name}: {one.earlier} then, {one.now} now"))
        if cause.HasField("divergence"):
            _show_divergence(cause.divergence, *optional_decoder(tokenizer, found.tokenizer))


def _from(source: str) -> str:
    if source == "computed":
        return source
    return f"from {'the ' * (source == 'engine')}{source_name(source).replace(', ', ' in ')}"


def _show_divergence(place: pb.Divergence, decode: Decode | None, why_not: str) -> None:
    texts = []
    for name, ids in (("both", place.before), ("then", place.earlier), ("now", place.now)):
        texts.append(decode(ids) if decode else "")
        if ids:
            print(f"    {name:>4}: {repr(texts[-1]) if decode else _numbers(ids)}")
    shared = min(map(len, texts[1:]))
    if decode is None:
        print(f"    These are ids: {printable(why_not)}.")
    elif shared and texts[1][:shared] == texts[2][:shared]:
        print("    The text is the same and the ids are not, as when a reply is tokenised again.")


def _numbers(ids: Sequence[int]) -> str:
    return " ".join(map(str, ids))


@app.command()
def transcript(
    context: typer.Context,
    session_id: SessionId,
    tokenizer: TokenizerFlag = None,
    ids: Annotated[bool, typer.Option("--ids", help="Print token ids, and not text.")] = False,
    as_json: Json = False,
) -> None:
    """Print a session's conversation, as text if its tokenizer is on this machine.

    It does not count as a use, so it delays no expiry and no eviction. Characters that could steer
    a terminal are shown as escapes.
    """
    request = pb.ReadTranscriptRequest(
        tenant=context.obj.tenant, session=check_name("session id", session_id)
    )
    found = call(context, request, pb.Transcript, QUICK_SECONDS)
    tokens = unpack_tokens(found.ids)
    decode, why_not = (None, "") if ids else optional_decoder(tokenizer, found.tokenizer)
    if why_not:
        print(f"kvtier-admin: showing ids: {printable(why_not)}", file=sys.stderr)
    if as_json or context.obj.as_json:
        media = [{"start": it.start, "end": it.end, "hash": it.hash.hex()} for it in found.media]
        head = {"version": found.version, "tokenizer": found.tokenizer, "media": media}
        print_json(head | {"tokens": tokens, "text": decode(tokens) if decode else None})
    elif decode is None:
        print(_numbers(tokens))
    else:
        text = "\n".join(map(_harmless, _with_media(found, tokens, decode).split("\n")))
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def _harmless(line: str) -> str:
    return "\t".join(map(printable, line.split("\t")))


def _with_media(found: pb.Transcript, tokens: list[int], decode: Decode) -> str:
    parts, at = list[str](), 0
    for item in found.media:
        # A single token is as likely to bear a salt, and has its text then.
        if item.end - item.start > 1:
            parts += decode(tokens[at : item.start]), f"[media of {item.end - item.start} tokens]"
            at = item.end
    return "".join(parts) + decode(tokens[at:])
