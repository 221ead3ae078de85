"""A pytest plugin that reports each test as it goes, and resumes a run that has died."""

import os
import sys
from collections import Counter
from collections.abc import Generator
from pathlib import Path

import pytest

from gpu_check.events import emit, read

_reports: list[pytest.TestReport] = []


def _events() -> Path:
    return Path(os.environ["GPU_CHECK_EVENTS"])


def _function(test_id: str) -> str:
    return test_id.partition("[")[0]


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        emit(_events(), kind="test", id=report.nodeid, outcome="failed", text=report.longreprtext)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """The other cases of a test that ended a run go last, since they may well do so too."""
    known = {test["id"]: test for test in read(_events(), "test")}
    fatal = Counter(_function(test["id"]) for test in known.values() if test.get("ended_run"))
    for item in items:
        if item.nodeid not in known:
            emit(_events(), kind="test", id=item.nodeid, outcome="not run")
    done = {test["id"] for test in known.values() if test["outcome"] != "not run"}
    items[:] = [item for item in items if item.nodeid not in done]
    items.sort(key=lambda item: fatal[_function(item.nodeid)])


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _reports.append(report)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    emit(_events(), kind="test", id=item.nodeid, outcome="running")
    _reports.clear()
    result = yield
    outcomes = {report.outcome for report in _reports}
    outcome = next(name for name in ("failed", "skipped", "passed") if name in outcomes)
    text = "\n".join(report.longreprtext for report in _reports if report.longrepr)
    if outcome == "failed":
        text += "".join(f"\n{title}:\n{body}" for title, body in _reports[-1].sections)
    if error := _lasting_cuda_error():
        outcome, text = "failed", f"{text}\nCUDA is unusable after this test: {error}"
        item.session.shouldstop = "CUDA is unusable"
    seconds = sum(report.duration for report in _reports)
    found = {"outcome": outcome, "seconds": seconds, "text": text, "ended_run": bool(error)}
    emit(_events(), kind="test", id=item.nodeid, **found)
    return result


def _lasting_cuda_error() -> str:
    """After a kernel has faulted, every later call of the process fails."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error)
    return ""
