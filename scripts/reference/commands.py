"""docs/commands.md."""

import itertools
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import Any

import typer.main
from kvtier_bench import cli as bench

from kvtier.cli import admin, serve
from kvtier.server.config.described import written
from kvtier.server.config.settings import Settings

from .markdown import code, prose, table

OPENING = """\
# Commands

kvtier installs three programs. [`kvtier`](#kvtier) runs the service,
[`kvtier-admin`](#kvtier-admin) inspects and manages it, and [`kvtier-bench`](#kvtier-bench)
measures it. This page has what each command prints for `--help`. A program's own options go before
the command's name:

```sh
kvtier-admin --address kv.example.com:7000 --tenant acme sessions --idle 2h
```"""
PROGRAMS = {"kvtier": serve.app, "kvtier-admin": admin.app, "kvtier-bench": bench.app}


def page() -> Iterator[str]:
    yield OPENING
    for name, app in PROGRAMS.items():
        program = typer.main.get_group(app)
        yield from (f"## {name}", prose(name, program.help))
        yield from _options(name, _shown(program))
        commands = {word: one for word, one in program.commands.items() if not one.hidden}
        shared = _shared(commands.values())
        own = {one.opts[0] for one in program.params}
        if others := [one for one in shared.values() if one.opts[0] not in own]:
            yield "Several commands take these:"
            yield from _options(name, others)
        for word, command in commands.items():
            yield from _command(f"{name} {word}", command, shared.keys())


def _shared(commands: Iterable[Any]) -> dict[tuple[str, str, str], Any]:
    """The options that most commands have, and that are therefore described once."""
    options = [[one for one in _shown(it) if one.opts[0][0] == "-" and one.help] for it in commands]
    counts = Counter(_row("", one) for some in options for one in some)
    often = {row for row, count in counts.items() if count > max(2, len(options) / 2)}
    return {row: one for some in options for one in some if (row := _row("", one)) in often}


def _command(name: str, command: Any, shared: Container[tuple[str, str, str]]) -> Iterator[str]:
    parameters = _shown(command)
    if name == "kvtier serve":
        parameters = [one for one in parameters if one.name not in Settings.model_fields]
    arguments = [_spelling(one) for one in parameters if one.param_type_name == "argument"]
    yield f"### {name}"
    if arguments:
        yield code(" ".join([name, *arguments]))
    yield prose(name, command.help)
    if name == "kvtier serve":
        yield "[Settings](settings.md) describes its other flags."
    yield from _options(name, [one for one in parameters if _row(name, one) not in shared])
    if common := [code(one.opts[0]) for one in parameters if _row(name, one) in shared]:
        yield f"It also takes {', '.join(common)}."


def _shown(command: Any) -> list[Any]:
    return [one for one in command.params if not one.hidden]


def _options(name: str, parameters: list[Any]) -> Iterator[str]:
    """A table for each panel of --help."""
    panels = list(dict.fromkeys(map(_panel, parameters)))
    ordered = sorted(parameters, key=lambda one: panels.index(_panel(one)))
    for panel, members in itertools.groupby(ordered, _panel):
        yield table((panel, "Default", "Meaning"), (_row(name, one) for one in members))


def _row(name: str, parameter: Any) -> tuple[str, str, str]:
    text = prose(f"{name} {parameter.opts[0]}", parameter.help)
    return code(_spelling(parameter)), _default(parameter), text


def _panel(parameter: Any) -> str:
    panel = parameter.rich_help_panel
    return panel if isinstance(panel, str) and panel != "Options" else "Option"


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        word = str(parameter.metavar or parameter.name.upper())
        word += "..." if parameter.nargs == -1 and not word.endswith("...") else ""
        return word if parameter.required or word[0] == "[" else f"[{word}]"
    flags = " / ".join(parameter.opts + parameter.secondary_opts)
    if parameter.is_flag:
        return flags
    kind = parameter.display_type(None).strip("<>").removesuffix(" range")
    return f"{flags} {parameter.metavar or (kind if '|' in kind else kind.upper())}"


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    default = getattr(parameter.default, "value", parameter.default)
    return "" if default is False or not parameter.show_default else code(written(default))
