"""What the fields of a row mean: one set of names, for every kind of file."""

import re
from functools import lru_cache
from typing import NamedTuple

_TOKENS = "(tokens?|length|len|tokencount)"
_TIME = "(request|arrival|start|created)?(timestamp|datetime|time|date)|ts|(creat|arriv)ed(at)?"
_NAMES = {
    "time": _TIME,
    "input": f"(num|usage)?(context|input|prompt|request|prefill){_TOKENS}|input",
    "output": f"(num|usage)?(generated|output|completion|response|decode){_TOKENS}|output",
    "session": "(session|conversation|chat|thread)(id)?",
    "tenant": "tenant",
    "parent": "parentchatid",
    "blocks": "hashids",
    "cache_read": "cachereadinputtokens",
    "cache_write": "cachecreationinputtokens",
    "log_type": "logtype",
}
HINTS = ("version", "block_tokens", "stop", "expected_return_seconds", "priority")
"""These count only beside `hash_ids`. In a log they mean other things, such as stop strings."""
_PREFERRED = {"timestamp", "inputlength", "outputlength", "sessionid"}
_BARE = {"input", "output", "chat", "conversation", "thread"}
"""Beside a count of tokens or an id, these hold the text."""
_UNITS = {"s": "s|secs?|seconds", "ms": "ms|millis|milliseconds", "us": "us|μs", "ns": "ns"}


class Columns(NamedTuple):
    places: dict[str, int]
    """Of each role, and each hint."""
    date: int | None
    """The place of the day, where the time is only that of the clock."""
    time_unit: str | None
    """Of numeric times, if the names tell it."""


@lru_cache(256)
def find_columns(names: tuple[str, ...]) -> Columns:
    """Raises `ValueError` if two names fit one role equally well."""
    places, date = {}, None
    for role in _NAMES:
        found = [at for at, name in enumerate(names) if role_of(name) == role]
        best = min((_rank(names[at]) for at in found), default=None)
        found = [at for at in found if _rank(names[at]) == best]
        found.sort(key=lambda at: _word(names[at]))
        if [_word(names[at]) for at in found] == ["date", "time"]:
            date = found.pop(0)
        if len(found) > 1:
            rivals = " and ".join(f"{names[at]!r:.80}" for at in found[:3])
            raise ValueError(f"{rivals} could each be the {role}; rename all but one")
        if found:
            places[role] = found[0]
    if "blocks" in places:
        places |= {hint: names.index(hint) for hint in HINTS if hint in names}
    if "input" in places and _word(names[places["input"]]) != "inputtokens":
        # Only Anthropic's `input_tokens` leaves out the cached ones.
        places = {role: at for role, at in places.items() if not role.startswith("cache_")}
    unit = _split_unit(names[places["time"]])[1] if "time" in places else None
    # Alibaba's Bailian traces and BurstGPT's count seconds, and do not say so.
    return Columns(places, date, unit or ("s" if {"parent", "log_type"} & set(places) else None))


@lru_cache(4096)
def role_of(name: str) -> str | None:
    """Case and punctuation don't matter. A nested name, like `usage.prompt_tokens`, may fit whole
    or by its last part."""
    words = _split_unit(name)[0], _word(name)
    fitting = (role for word in words for role in _NAMES if re.fullmatch(_NAMES[role], word))
    return next(fitting, None)


def _rank(name: str) -> tuple[bool, int, bool]:
    return _word(name) in _BARE, name.count("."), _word(name) not in _PREFERRED


def _word(name: str) -> str:
    return _split_unit(name.rpartition(".")[2] or name)[0]


def _split_unit(name: str) -> tuple[str, str | None]:
    key = re.sub(r"[\W_]", "", name[:200].lower()).removesuffix("utc")
    for unit, pattern in _UNITS.items():
        if match := re.fullmatch(f"({_TIME})(in)?({pattern})", key):
            return match[1], unit
    return key, None
