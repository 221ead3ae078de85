"""Write the generated pages and the plot, or with --check, fail if one is stale."""

import sys
from pathlib import Path

from . import api, commands, plot, settings

DOCS = Path(__file__).resolve().parents[2] / "docs"
NOTICE = "<!-- Made from the code by `make reference`. Edit the descriptions there. -->"


def main() -> None:
    pages = {"settings.md": settings.page, "commands.md": commands.page, "api.md": api.page}
    fresh = {DOCS / name: "\n\n".join([NOTICE, *page()]) + "\n" for name, page in pages.items()}
    fresh[DOCS / "images/speed.svg"] = plot.svg((DOCS / "benchmarks.md").read_text())
    stale = [path for path, text in fresh.items() if not path.exists() or path.read_text() != text]
    if stale and "--check" in sys.argv:
        sys.exit(f"stale pages: {', '.join(path.name for path in stale)}; run `make reference`")
    for path in stale:
        path.write_text(fresh[path])


if __name__ == "__main__":
    main()
