"""docs/api.md."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kvtier
from kvtier.core import limits
from kvtier.engines.transformers import SessionModel

from .markdown import attribute_docstrings, code, prose, table

OPENING = f"""\
# The Python API

This page describes every name in `kvtier`, and `SessionModel` in `kvtier.engines.transformers`.
[Your own engine](python.md) shows them in use. `KvtierConnector` in `kvtier.engines.vllm` and
`KvtierStorage` in `kvtier.engines.sglang` are called only by their engines. Every other module is
private, and [may change](internals/compatibility.md).

A call's `timeout` is in seconds. A prompt has at most {limits.MAX_TOKENS:,} tokens, in at most
{limits.MAX_CHUNKS:,} chunks, and each id is from 0 to 2³² - 1. A session id has 1 to
{limits.MAX_NAME_CHARACTERS:,} characters of any Unicode. A request may take
{limits.MAX_MESSAGE_BYTES >> 20} MiB, of which {limits.MAX_PARSED_BYTES >> 20} MiB besides its token
ids, and {limits.MAX_MESSAGE_LIST_BYTES >> 20} MiB in lists of at most {limits.MAX_MESSAGE_ITEMS:,}
items."""
FIRST = ("Client", "ModelSpec", "Cache")
# Users make these themselves, and get the others from calls.
CONSTRUCTED = ("Client", "AsyncClient", "ModelSpec", "LayerGroup", "Paged", "SessionModel")


def page() -> Iterator[str]:
    yield OPENING
    named = {name: getattr(kvtier, name) for name in dict.fromkeys([*FIRST, *kvtier.__all__])}
    errors = {name: one for name, one in named.items() if issubclass(one, kvtier.Error)}
    twins = {name: one for name, one in named.items() if name.startswith("Async")}
    for name, one in named.items():
        if name not in errors | twins:
            yield from _class(one)
    yield from _class(SessionModel)
    yield "## Errors"
    rows = ((code(name), prose(name, one.__doc__)) for name, one in errors.items())
    yield table(("Error", "Meaning"), rows)
    yield "## asyncio\n\nEach class has its twin's methods and arguments. These differ:"
    yield table(("Name", "Meaning"), _differences(twins))


def _class(cls: type[Any]) -> Iterator[str]:
    name = cls.__name__
    yield f"## {name}"
    if name in CONSTRUCTED:
        yield _signature(name, cls)
    # A dataclass without a docstring is given its signature as one.
    yield prose(name, "" if (cls.__doc__ or "").startswith(f"{name}(") else cls.__doc__)
    if name in CONSTRUCTED and cls.__init__.__doc__ and "__dataclass_fields__" not in vars(cls):
        yield prose(name, cls.__init__.__doc__)
    members = _members(cls)
    texts = attribute_docstrings(Path(inspect.getfile(cls)), name)
    texts |= {key: one.__doc__ for key, one in members.items() if isinstance(one, property)}
    rows = [(code(key), prose(f"{name}.{key}", texts[key])) for key in texts if key[0] != "_"]
    if rows:
        yield table(("Attribute", "Meaning"), rows)
    for key, one in members.items():
        if inspect.isfunction(one):
            yield f"### {name}.{key}"
            yield from (_signature(key, one), prose(f"{name}.{key}", one.__doc__))


def _members(cls: type) -> dict[str, Any]:
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("kvtier.")]
    return {key: one for base in own for key, one in vars(base).items() if key[0] != "_"}


def _signature(name: str, function: Any) -> str:
    given = inspect.signature(function).parameters.values()
    plain = [one.replace(annotation=one.empty) for one in given if one.name != "self"]
    return code(f"{name}{inspect.Signature(plain)}")


def _differences(twins: dict[str, type]) -> Iterator[tuple[str, str]]:
    for name, cls in twins.items():
        yield code(name), prose(name, cls.__doc__)
        for key, one in vars(cls).items():
            if key[0] != "_" and inspect.isfunction(one) and one.__doc__:
                yield code(f"{name}.{key}"), prose(key, one.__doc__)
