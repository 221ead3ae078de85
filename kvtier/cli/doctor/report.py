"""Shows the findings as they come."""

import textwrap
from collections import Counter
from collections.abc import Iterable

from kvtier.cli.doctor.finding import Finding
from kvtier.cli.output import print_json, printable

_WIDTH = 100


def report(findings: Iterable[Finding], as_json: bool) -> bool:
    """Whether no check failed."""
    seen = []
    for finding in findings:
        seen.append(finding)
        if not as_json:
            head = f"{finding.result:<6}{finding.check:<14}"
            lines = textwrap.wrap(
                printable(" ".join(finding.text.splitlines())),
                _WIDTH - len(head),
                break_long_words=False,
                break_on_hyphens=False,
            )
            print(head + f"\n{' ' * len(head)}".join(lines), flush=True)
    counts = Counter(finding.result for finding in seen)
    if as_json:
        print_json({"findings": [finding._asdict() for finding in seen]})
    else:
        print(f"\n{counts['fail']} to mend, and {counts['warn']} to look at.")
    return not counts["fail"]
