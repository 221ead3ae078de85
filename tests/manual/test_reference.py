"""The generated references cover what the code has, and what the releases have promised."""

import re

import pytest
from typer.testing import CliRunner

from kvtier.cli import serve
from kvtier.server.config.described import describe
from kvtier.server.config.settings import Settings
from kvtier.wire.variables import CLIENT_VARIABLES
from scripts.reference import commands, settings
from tests.compat import surface
from tests.manual.pages import ROOT

RELEASED = "".join(path.read_text() for path in ROOT.glob("tests/compat/releases/*/surface.txt"))


def test_every_released_setting_is_described():
    keys = set(re.findall(r"^settings \S+: takes (\S+)", RELEASED, re.MULTILINE))
    assert len(keys) > 80
    assert keys - set(re.findall(r"[`.](\w+)]?`", "\n".join(settings.page()))) == set()


def test_every_released_command_and_flag_is_described():
    flags = re.findall(r"^command (.*): takes (--[\w-]+)", RELEASED, re.MULTILINE)
    parts = re.split(r"^#+ (.*)", "\n".join(commands.page()), flags=re.MULTILINE)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    sections["kvtier serve"] += "\n".join(settings.page())
    assert len(flags) > 200
    assert [one for one in flags if not re.search(rf"{one[1]}[ `]", sections[one[0]])] == []


def test_the_variables_that_are_described_are_those_that_a_client_reads():
    assert {*CLIENT_VARIABLES, "KVTIER_CONFIG"} == surface._variables()


def test_each_default_that_is_shown_reads_back_as_the_default():
    shown = {one.key: one.default for one in describe(Settings, Settings.model_fields)}
    given = {key: default for key, default in shown.items() if default is not None}
    assert (given["host_memory"], given["kv_ttl"]) == ("2GiB", "never")
    read, defaults = dict(Settings(**given)), dict(Settings())
    assert {key: read[key] for key in given} == pytest.approx({key: defaults[key] for key in given})


def test_help_describes_the_flags_of_serve_and_names_the_other_settings():
    shown = CliRunner().invoke(serve.app, ["serve", "--help"], env={"COLUMNS": "900"}).output
    assert "[/DB]" in shown and "Default: 2GiB" in shown
    named = set(re.findall(r"\w+", shown.replace("--", " ").replace("-", "_")))
    assert Settings.model_fields.keys() - named == set()


def test_a_setting_without_a_description_is_refused(monkeypatch):
    monkeypatch.setattr(Settings.model_fields["kv_ttl"], "description", None)
    with pytest.raises(SystemExit, match="kv_ttl has no description"):
        list(settings.page())
