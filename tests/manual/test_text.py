"""What the manual names exists: pages, headings, files, commands, flags and settings."""

import re

import pytest
import typer.main
from kvtier_bench import cli as bench

from kvtier.cli import admin, serve
from kvtier.server.config.settings import load_settings
from tests.manual.pages import PAGES, ROOT, blocks, name, prose

APPS = {"kvtier": serve.app, "kvtier-admin": admin.app, "kvtier-bench": bench.app}
each_page = pytest.mark.parametrize("page", PAGES, ids=name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def flags(command):
    return {flag for one in command.params for flag in one.opts + one.secondary_opts} | {"--help"}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\]\(([^)#]+\.md)", prose(ROOT / "README.md")))
    assert linked == {name(page) for page in PAGES} - {"README.md"}


@each_page
def test_commands_and_their_flags_exist(page):
    fenced = "".join(blocks(page, "", "sh")).replace("\\\n", " ").splitlines()
    for line in fenced + re.findall(r"`([^`\n]+)`", prose(page)):
        program, *words = line.split(" #")[0].split() or [""]
        if program not in APPS or not words or not words[0].islower() or words[0][0] in "-[":
            continue
        group = typer.main.get_command(APPS[program])
        assert words[0] in group.commands, line
        known = flags(group) | flags(group.commands[words[0]])
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(words))) <= known, line


@each_page
def test_make_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = re.findall(r"(?:^|`)make ([a-z][\w-]*)(?=`|$| +[#A-Z])", page.read_text(), re.MULTILINE)
    assert set(named) <= set(targets)


def test_the_example_configuration_loads(tmp_path):
    (tmp_path / "kvtier.toml").write_text(blocks("docs/settings.md", "toml")[0])
    assert load_settings(tmp_path / "kvtier.toml", {}).host_memory == 256 * 2**30
