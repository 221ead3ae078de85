"""What the fields of a row mean: one set of names, for every kind of file."""

import re
from functools import lru_cache
from typing import NamedTuple

_TOKENS = "(tokens?|length|len|tokencount)"
_TIME = (
    "(request|arrival|start|created)?(timestamp|datetime|time|date)|ts|(creat|arriv)ed(at)?"
    "|time(local|iso8601)"
)
_NAMES = {
    "time": _TIME,
    "input": f"(num)?(context|input|prompt|request|prefill){_TOKENS}|input",
    "output": f"(num)?(generated|output|completion|response|decode|candidates){_TOKENS}|output",
    "session": "(session|conversation|chat|thread)(id)?",
    "tenant": "tenant",
    "parent": "parentchatid",
    "blocks": "hashids",
    "cache_read": "cachereadinputtoken(s|count)",
    "cache_write": "cache(creation|write)inputtoken(s|count)",
    "log_type": "logtype",
}
HINTS = ("version", "block_tokens", "stop", "expected_return_seconds", "priority")
"""These count only beside `hash_ids`. In a log they mean other things, such as stop strings."""
_PREFERRED = {"timestamp", "timeiso8601", "inputlength", "outputlength", "sessionid"}
_BARE = {"input", "output", "chat", "conversation", "thread"}
"""Beside a count of tokens or an id, these hold the text."""
_UNITS = {"s": "s|secs?|seconds", "ms": "ms|millis|milliseconds", "us": "us|μs", "ns": "ns"}


class Columns(NamedTuple):
    places: dict[str, int]
    """Of each role, and each hint."""
    date: int | None
    """The place of the day, for a time that is only that of the clock."""
    time_unit: str | None
    """Of numeric times, if their name tells it."""
    usual_unit: str | None
    """Of numbers that are no Unix times, if the names are those of a known format."""
    is_length: bool
    """Whether the input's name leaves open that it counts tokens."""


class _Name(NamedTuple):
    role: str | None
    word: str
    unit: str | None
    depth: int


@lru_cache(256)
def find_columns(names: tuple[str, ...]) -> Columns:
    """Raises `ValueError` if two names fit one role equally well."""
    read, places, date = list(map(_read, names)), dict[str, int](), None
    has_blocks = any(name.role == "blocks" for name in read)
    for role in _NAMES:
        ranks = {at: _rank(name, has_blocks) for at, name in enumerate(read) if name.role == role}
        days = [at for at in ranks if read[at].word == "date"]
        if len(days) == 1 and sum(not _is_doubtful(read[at]) for at in ranks) > 1:
            del ranks[date := days[0]]
        best = min(ranks.values(), default=None)
        found = [at for at, rank in ranks.items() if rank == best]
        if len(found) == 1:
            places[role] = found[0]
        elif found and not (has_blocks and role == "session"):  # The blocks tell what returns.
            rivals = " and ".join(sorted(f"{names[at]!r:.80}" for at in found)[:3])
            raise ValueError(f"{rivals} could each be the {role}; rename all but one")
    if has_blocks:
        places |= {hint: names.index(hint) for hint in HINTS if hint in names}
    time, prompt = (read[places[it]] if it in places else _read("") for it in ("time", "input"))
    if prompt.word not in ("inputtokens", "inputtokencount"):
        # Only Anthropic's and Bedrock's counts leave out the cached tokens.
        places = {role: at for role, at in places.items() if not role.startswith("cache_")}
    # Alibaba's Bailian traces and BurstGPT's count seconds, and Mooncake's whole milliseconds.
    in_seconds = "parent" in places or ("log_type" in places and prompt.word == "requesttokens")
    usual = "s" if in_seconds else "ms" if has_blocks else None
    return Columns(places, date, time.unit, usual, _is_doubtful(prompt) and not has_blocks)


def role_of(name: str) -> str | None:
    return _read(name).role


def _rank(name: _Name, has_blocks: bool) -> tuple[int, ...]:
    is_doubtful = _is_doubtful(name) and not (has_blocks and name.role != "time")
    # OpenAI's `created` is the reply's, in whole seconds, and nginx's `request_time` a duration.
    is_second = name.word in ("created", "requesttime")
    return name.word in _BARE, is_doubtful, name.depth, is_second, name.word not in _PREFERRED


def _is_doubtful(name: _Name) -> bool:
    """In a log, a length may count bytes or be the model's limit, and `time_ms` be a duration."""
    is_span = name.unit is not None and name.word in ("time", "requesttime")
    return is_span or name.word.endswith(("length", "len"))


@lru_cache(4096)
def _read(name: str) -> _Name:
    """Case and punctuation don't matter. A nested name, like `gen_ai.conversation.id`, may fit by
    any of its ends."""
    parts = re.split(r"\.(?! )", name[-200:].lower())
    for first in reversed(range(len(parts))):
        word = re.sub(r"^usage(?=.*token)|[\W_]", "", "".join(parts[first:]))
        word, unit = word.removesuffix("utc"), None
        for one, pattern in _UNITS.items():
            if match := re.fullmatch(f"({_TIME})(in)?({pattern})", word):
                word, unit = match[1], one
                break
        for role, pattern in _NAMES.items():
            if re.fullmatch(pattern, word):
                return _Name(role, word, unit, len(parts))
    return _Name(None, "", None, len(parts))
