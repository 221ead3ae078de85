"""The public names, flags, settings, metrics and routes only grow."""

import re
from importlib.metadata import version
from typing import Literal

import pydantic
import pytest
import typer.main

import kvtier
from tests.compat.stored import RELEASES
from tests.compat.surface import (
    LISTING,
    broken,
    of_class,
    of_command,
    of_function,
    of_table,
    surface,
)
from tests.manual.pages import ROOT


def test_this_version_is_recorded():
    assert version("kvtier") in [release.name for release in RELEASES], "run `make record-release`"


def test_nothing_released_is_gone(release, endpoint):
    released, present = (release / LISTING).read_text().splitlines(), surface(endpoint)
    assert broken(released, present) == [], "see docs/internals/compatibility.md"
    for kind in ("python", "command", "settings", "metric", "http"):
        assert broken(released, (line for line in present if not line.startswith(kind)))


def test_the_manual_names_every_public_class():
    named = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    engines = {"SessionModel", "KvtierConnector", "KvtierStorage"}
    assert {*kvtier.__all__, *engines} - named == set()


@pytest.mark.parametrize("name", ["Client", "Cache", "Ticket", "LayerSave", "LayerRestore"])
def test_each_async_class_mirrors_its_twin(name):
    def lines(cls):
        found = {line.replace("__a", "__") for line in of_class(name, cls)}
        return {line.replace(": coroutine", ": callable") for line in found}

    assert lines(getattr(kvtier, f"Async{name}")) == lines(getattr(kvtier, name))


async def _awaited(a, b=1, *, c=2): ...


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, False),
        (lambda a=0, b=1, c=2: 0, False),
        (lambda a, b=1: 0, True),
        (lambda x, b=1, *, c=2: 0, True),
        (lambda a, x=0, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=5, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
        (_awaited, True),
    ],
)
def test_the_check_judges_a_signature(later, breaks):
    released = of_function("f", lambda a, b=1, *, c=2: 0)
    assert bool(broken(released, of_function("f", later))) == breaks


def test_the_check_judges_a_command():
    def lines(function):
        app = typer.Typer(add_completion=False)
        app.command()(function)
        return list(of_command("c", typer.main.get_command(app)))

    def released(size: int = 1): ...
    def longer(size: int = 1, fast: bool = False): ...
    def stricter(name: str, size: int = 1): ...

    assert broken(lines(released), lines(longer)) == []
    assert "gone: command c: takes --fast" in broken(lines(longer), lines(released))
    assert broken(lines(released), lines(stricter)) == ["new: command c: requires argument 0"]


def test_the_check_judges_a_setting_inside_a_table():
    def lines(*choices):
        table = pydantic.create_model("Table", mode=(Literal[choices], "on"))
        return list(of_table("t", pydantic.create_model("Top", plans=(dict[str, table], {}))))

    assert broken(lines("on"), lines("on", "off")) == []
    assert broken(lines("on", "off"), lines("on")) == ["gone: settings t.plans.mode: allows off"]
