"""The chat command."""

import json
import math
import os
import random
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from kvtier.core.limits import MAX_TOKENS
from kvtier.planning.inputs.trace import read_trace
from kvtier_bench.chat.conversations import Conversation, Passage, Shape, Turn, generate
from kvtier_bench.chat.endpoint import Endpoint, Reply, RequestError, parse_url
from kvtier_bench.chat.load import Load, Outcome, drive
from kvtier_bench.chat.split import Daemons, split_figures, split_notes
from kvtier_bench.chat.summary import summarise, table
from kvtier_bench.chat.traces import Replay, from_trace
from kvtier_bench.errors import BenchError, require
from kvtier_bench.options import Json, Out, parse
from kvtier_bench.report import Progress, Report

_GENERATED, _TRACE = "Generated conversations", "A trace"
_GENERATOR_ONLY = "conversations turns system_tokens first_tokens later_tokens think rate"
_TRACE_ONLY = "block_tokens requests shrink speedup"
_PROGRESS_SECONDS = 5.0

app = typer.Typer()


def _finite(value: float) -> float:
    """In older versions of typer, nan is within any range."""
    if not math.isfinite(value):
        raise typer.BadParameter("it must be a finite number")
    return value


def _count(text: str, panel: str | None, low: int = 1) -> Any:
    return typer.Option(min=low, max=MAX_TOKENS, metavar="N", help=text, rich_help_panel=panel)


def _amount(text: str, panel: str | None, low: float = 0.0) -> Any:
    return typer.Option(
        min=low, max=1e6, metavar="X", callback=_finite, help=text, rich_help_panel=panel
    )


@app.command("chat")
def _chat(
    context: typer.Context,
    url: Annotated[str, typer.Argument(help="The server, such as http://127.0.0.1:8000.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the server's only one.")
    ] = None,
    api_key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable that holds the API key.")
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="The most requests in flight.")
    ] = Load.concurrency,
    output_tokens: Annotated[
        int, _count("The longest reply, unless a trace gives it.", None)
    ] = Shape.output_tokens,
    session_ids: Annotated[
        bool, typer.Option("--session-ids", help="Name each conversation to kvtier's connector.")
    ] = False,
    daemon: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS",
            help="The server's kvtier daemon, to split the prompt tokens by source. Repeat it for "
            "each of several. KVTIER_TOKEN gives an admin's token.",
        ),
    ] = None,
    body: Annotated[
        str, typer.Option(metavar="JSON", help="More fields for each request; null removes one.")
    ] = "{}",
    timeout: Annotated[float, _amount("Seconds for a whole reply.", None, 0.001)] = 600.0,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Default: a new one, so new prompts.")
    ] = None,
    conversations: Annotated[int, _count("How many.", _GENERATED)] = Shape.conversations,
    turns: Annotated[int, _count("In each.", _GENERATED)] = Shape.turns,
    system_tokens: Annotated[
        int, _count("A system prompt that all share.", _GENERATED, 0)
    ] = Shape.system_tokens,
    first_tokens: Annotated[int, _count("The first message.", _GENERATED)] = Shape.first_tokens,
    later_tokens: Annotated[int, _count("Each later one.", _GENERATED)] = Shape.later_tokens,
    think: Annotated[
        float, _amount("Mean seconds from a reply to the next turn.", _GENERATED)
    ] = Shape.think_seconds,
    rate: Annotated[
        float, _amount("New conversations per second; 0 starts all at once.", _GENERATED)
    ] = Shape.rate,
    trace: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Replay this.", rich_help_panel=_TRACE),
    ] = None,
    block_tokens: Annotated[int, _count("Tokens in its blocks.", _TRACE)] = Replay.block_tokens,
    requests: Annotated[int, _count("How many, from its start.", _TRACE)] = Replay.requests,
    shrink: Annotated[int, _count("Divide its lengths by this.", _TRACE)] = Replay.shrink,
    speedup: Annotated[float, _amount("Divide its times by this.", _TRACE, 0.001)] = Replay.speedup,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Multi-turn load on the OpenAI-compatible server at URL: time to first token, and hits.

    Run it with and without kvtier, and compare the `returning` rows. It sends to URL alone, with no
    proxy and no redirect. Prompts are random common words, and a length counts words. A generated
    conversation carries the server's real replies. In a trace, a request continues the conversation
    that last sent its longest known prefix, if that is over half of the earlier request.

    `first_token` lasts until the first content, reasoning or tool call. `per_output_token` is the
    mean gap between later tokens, and `whole_reply` the time to the stream's end. `throughput`
    includes the think times. `send_delay` is how late requests left; if it is large, raise
    --concurrency. A failed turn is counted in `errors` and not sent again. Ctrl-C prints the
    figures so far.
    """
    endpoint = Endpoint(parse("URL", url, parse_url), timeout, _api_key(api_key_env))
    fields = parse("--body", body, _body)
    seed = random.randrange(10**9) if seed is None else seed
    if trace is None:
        _refuse(context, _TRACE_ONLY, "it needs --trace")
        lengths = system_tokens, first_tokens, later_tokens, output_tokens
        shape = Shape(conversations, turns, *lengths, think, rate)
        planned, source = generate(shape, seed), asdict(shape)
    else:
        _refuse(context, _GENERATOR_ONLY, "the trace decides that; leave out one of the two")
        replay = Replay(block_tokens, requests, shrink, speedup)
        planned = from_trace(read_trace(trace, block_tokens), replay, output_tokens, seed)
        source = {"trace": str(trace), **asdict(replay)}
    report = Report("chat", as_json, out)
    load = Load(model or _only_model(endpoint), concurrency, session_ids, fields)
    total = sum(len(conversation.turns) for conversation in planned)
    daemons = Daemons(daemon) if daemon else None
    _try_once(endpoint, load)
    if daemons:
        daemons.restart(1)
    report.progress(f"{total} turns of {len(planned)} conversations to {load.model}, seed {seed}")
    outcomes: list[Outcome] = []
    try:
        _collect(drive(endpoint, planned, load), outcomes, total, report.progress)
    finally:
        # Ctrl-C ends a long run with the figures so far.
        summary = summarise(outcomes)
        setup = {"url": endpoint.url, "seed": seed, **asdict(load), **source}
        summary["split"], notes = _split(daemons, summary["all"])
        report.finish(
            {"setup": setup, "unfinished": total - len(outcomes), **summary}, table(summary, notes)
        )


def _split(daemons: Daemons | None, run: dict[str, Any]) -> tuple[dict[str, Any] | None, list[str]]:
    if daemons is None:
        text = "Cached tokens include the engine's own hits. --daemon tells kvtier's from those."
        return None, [text] * bool(run["cached_tokens"])
    try:
        split = daemons.since(run["requests"] - run["errors"])
    except BenchError as error:  # The run's other figures still stand.
        return None, [f"No split: {error}"]
    return split_figures(split), split_notes(split, run["prompt_tokens"])


def _collect(
    stream: Iterator[Outcome], outcomes: list[Outcome], total: int, progress: Progress
) -> None:
    answered, told = 0, time.monotonic()
    for outcome in stream:
        outcomes.append(outcome)
        answered += isinstance(outcome.result, Reply)
        if time.monotonic() - told >= _PROGRESS_SECONDS:
            told = time.monotonic()
            progress(f"{len(outcomes)} of {total} turns, {len(outcomes) - answered} failed")
    require(answered > 0, f"no request was answered; the first got {outcomes[0].result}")


def _refuse(context: typer.Context, names: str, reason: str) -> None:
    for name in names.split():
        source = context.get_parameter_source(name)
        if source is not None and source.name != "DEFAULT":
            raise typer.BadParameter(reason, param_hint=f"--{name.replace('_', '-')}")


def _api_key(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        # The flag's value is not shown, since it may be the key itself.
        reason = "it must name an environment variable that holds a key, in printable ASCII"
        raise typer.BadParameter(reason, param_hint="--api-key-env")
    return key


def _body(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise ValueError(f"""{text!r} is not a JSON object, such as '{{"ignore_eos": true}}'""")
    if taken := fields.keys() & {"messages", "stream", "n"}:
        raise ValueError(f"the benchmark decides {', '.join(sorted(taken))}")
    if not isinstance(fields.get("kv_transfer_params") or {}, dict):
        raise ValueError("kv_transfer_params must be an object")
    return fields


def _only_model(endpoint: Endpoint) -> str:
    try:
        models = endpoint.models()
    except RequestError as error:
        raise BenchError(f"can't list the models ({error}); check URL, or give --model") from None
    require(len(models) == 1, f"the server has the models {models}; choose one with --model")
    return models[0]


def _try_once(endpoint: Endpoint, load: Load) -> None:
    """So that a wrong address, key, model or field costs no run."""
    turn = Turn([Passage("hello", 1)], output_tokens=1)
    for outcome in drive(endpoint, [Conversation("", [turn])], replace(load, session_ids=False)):
        require(isinstance(outcome.result, Reply), f"a trial request failed: {outcome.result}")
