"""The report, for people and for scripts."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from gpu_check.stages import Result

_MAX_FAILURES_SHOWN = 20
_REHEARSAL = (
    "**This is a rehearsal on a stand-in device. No GPU ran, and no figure means anything.**"
)


def has_passed(results: Sequence[Result]) -> bool:
    return all(result.outcome == "passed" for result in results)


def write(folder: Path, results: Sequence[Result], *, is_rehearsal: bool) -> None:
    stages = [asdict(result) for result in results]
    whole = {"passed": has_passed(results), "is_rehearsal": is_rehearsal, "stages": stages}
    sections = [summary(results, is_rehearsal=is_rehearsal), *_details(results)]
    (folder / "gpu-check.json").write_text(json.dumps(whole, indent=1) + "\n")
    (folder / "gpu-check.md").write_text("\n\n".join(sections) + "\n")


def summary(results: Sequence[Result], *, is_rehearsal: bool) -> str:
    sections = [f"# GPU check: {'passed' if has_passed(results) else 'not passed'}"]
    if is_rehearsal:
        sections.append(_REHEARSAL)
    stages = [(one.name, one.outcome, f"{one.seconds:.0f}", _counts(one)) for one in results]
    sections.append(_table(("stage", "outcome", "seconds", "tests"), stages))
    if figures := [figure["cells"] for result in results for figure in result.figures]:
        sections.append(_table(("what", "target", "measured", "result", "figures"), figures))
    return "\n\n".join(sections)


def _counts(result: Result) -> str:
    counts = Counter(test["outcome"] for test in result.tests)
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())


def _details(results: Sequence[Result]) -> Iterator[str]:
    facts = [(one.name, fact["what"], fact["value"]) for one in results for fact in one.facts]
    yield "## The machine, and figures with no target"
    yield _table(("stage", "what", "value"), facts)
    tests = [test for result in results for test in result.tests]
    failed = [test for test in tests if test["outcome"] not in ("passed", "skipped", "not run")]
    failures = [(f"{one.name}: {one.outcome}", one.log_tail) for one in results if one.log_tail]
    failures += [(f"{test['id']}: {test['outcome']}", test["text"]) for test in failed]
    yield from _listings("Failures", failures[:_MAX_FAILURES_SHOWN])
    if len(failures) > _MAX_FAILURES_SHOWN:
        yield f"gpu-check.json has the other {len(failures) - _MAX_FAILURES_SHOWN}."
    profiles = [(found["what"], found["text"]) for one in results for found in one.profiles]
    yield from _listings("Profiles", profiles)
    if tests:
        yield "## Every test"
        rows = [(test["id"], test["outcome"], f"{test.get('seconds', 0):.2f}") for test in tests]
        yield _table(("test", "outcome", "seconds"), rows)


def _listings(title: str, listings: Sequence[tuple[str, str]]) -> Iterator[str]:
    if listings:
        yield f"## {title}"
    for heading, text in listings:
        yield f"### {heading}\n\n````\n{text}\n````"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        plain = (" ".join(cell.split()).replace("|", "\\|") for cell in cells)
        return f"| {' | '.join(plain)} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])
