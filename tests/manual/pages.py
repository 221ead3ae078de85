"""The manual's pages, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page, *languages):
    found = _FENCED.findall((ROOT / page).read_text())
    return [code for language, code in found if language in languages]


def prose(page):
    return _FENCED.sub("", page.read_text())
