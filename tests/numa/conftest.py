"""For the machine that scripts/test-numa.sh starts, whose kernel settings these tests change."""

import json
import os
import sys
import time

import pytest

from tests.support.launcher import launch
from tests.support.workers import ROOT

_EMULATED_SECONDS = 600

if not os.environ.get("NUMA_TEST_MACHINE"):
    pytest.exit("these tests change the kernel's settings; run them with `make test-numa`")


def pytest_runtest_logreport(report):
    """At once, since the summary is minutes away."""
    if report.failed:
        print(f"\n{report.longreprtext}")


def _python(call):
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tests.numa import processes"
    return [sys.executable, "-c", f"{code}; processes.{call}"]


@pytest.fixture
def start(make_daemon):
    """Starts a daemon, after the function of processes.py that `first` calls."""

    def start(first="bind()", **settings):
        daemon = make_daemon(**{"host_memory": "96MiB", "disk_size": 0} | settings)
        daemon.command = [*_python(f"{first}; processes.serve.main()"), "serve"]
        process = daemon.spawn().process
        # Asking for its status again and again would take most of the emulator's time.
        while process.poll() is None and "serving on" not in daemon.log:
            time.sleep(0.5)
        assert process.poll() is None, daemon.log
        return daemon

    return start


@pytest.fixture
def work(tmp_path):
    """Runs `processes.work` in a process of its own, and gives what it found."""

    def work(daemon, call, session, **where):
        out, err = tmp_path / "out", tmp_path / "err"
        out.write_text("")
        command = _python(f"work({daemon.address!r}, {call!r}, {session!r}, **{where!r})")
        assert launch(command, os.environ, out, err).wait(_EMULATED_SECONDS) == 0, err.read_text()
        return json.loads(out.read_text())

    return work
