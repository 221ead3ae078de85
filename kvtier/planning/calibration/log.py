"""The requests that the gateway has logged, in the order of arrival."""

from collections import Counter
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from kvtier.core.limits import MAX_TOKENS
from kvtier.planning.inputs.text import TraceError, numbered_lines
from kvtier.planning.models.architecture import Floats

_Tokens = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
_Seconds = Annotated[float, Field(ge=0, le=1e6)]


class _Usage(BaseModel):
    prompt_tokens: _Tokens
    completion_tokens: _Tokens
    cached_tokens: _Tokens = 0


class _Line(BaseModel):
    timestamp: AwareDatetime
    status: int
    seconds: _Seconds
    tenant: str = ""
    session_id: str = ""
    model: str = ""
    engine: str = ""
    usage: _Usage | None = None
    first_token_seconds: _Seconds | None = None
    failovers: int = 0


class RequestLog(NamedTuple):
    """Times are in seconds from the first arrival."""

    at: Floats
    first_token_seconds: Floats
    """NaN unless the reply was streamed."""
    seconds: Floats
    prompt_tokens: Floats
    output_tokens: Floats
    cached_tokens: Floats
    engine: NDArray[np.intp]
    previous: NDArray[np.intp]
    """The place of the session's last request before this one, or -1."""


def read_log(path: Path, served_name: str | None) -> tuple[RequestLog, int]:
    """Those of one model that one engine has answered in full, and how many of it were not."""
    rows, failed = list[tuple[tuple[float, ...], str, str, tuple[str, str]]](), Counter[str]()
    for number, text in numbered_lines(path):
        if not text.strip():
            continue
        line = _parsed(path, number, text)
        if line is None:
            continue
        usage = line.usage
        if line.status != 200 or line.failovers or not (usage and usage.prompt_tokens):
            failed[line.model] += 1
            continue
        first = np.nan if line.first_token_seconds is None else line.first_token_seconds
        cached = min(usage.cached_tokens, usage.prompt_tokens)
        times = line.timestamp.timestamp(), first, line.seconds
        numbers = *times, usage.prompt_tokens, usage.completion_tokens, cached
        rows.append((numbers, line.model, line.engine, (line.tenant, line.session_id)))
    name = _choose(path, sorted({model for _, model, _, _ in rows}), served_name)
    rows = sorted((row for row in rows if row[1] == name), key=lambda row: row[0][0])
    latest, previous = dict[tuple[str, str], int](), []
    for place, (_, _, _, session) in enumerate(rows):
        previous.append(latest.get(session, -1) if session[1] else -1)
        latest[session] = place
    at, *columns = np.array([row[0] for row in rows], np.float64).T
    _, engines = np.unique(np.array([row[2] for row in rows], object), return_inverse=True)
    return RequestLog._make([at - at[0], *columns, engines, np.array(previous)]), failed[name]


def _parsed(path: Path, number: int, text: str) -> _Line | None:
    """None for a last line that the gateway is still writing."""
    try:
        return _Line.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "json_invalid" and number > 1 and not text.endswith("\n"):
            return None
        where = ".".join(map(str, problem["loc"])) or "the line"
        raise TraceError(
            f"{path}, line {number}: {where}: {problem['msg']}; give the request_log of "
            "`kvtier gateway`"
        ) from None


def _choose(path: Path, names: list[str], served_name: str | None) -> str:
    if not names:
        raise TraceError(f"{path} has no request that was answered")
    if served_name is None and len(names) == 1:
        return names[0]
    if served_name not in names:
        raise TraceError(f"give one of the log's models as --served-name: {', '.join(names[:20])}")
    return served_name
