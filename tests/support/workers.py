"""Workers that can be held, stopped or killed at a chosen step, and what a process holds."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import kvtier
from kvtier.wire.transports.local import LocalTransport
from tests.support.kv import SPEC, restore, save, tokens_for

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def spawned(function, *arguments, **env):
    """A new interpreter that calls a module's function. The arguments travel as their repr."""
    name = function.__name__
    code = f"from {function.__module__} import {name}; {name}(*{arguments!r})"
    with subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | env,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output.strip()


def run(function, *arguments, **env):
    """Call the function in a new interpreter, and return what it printed."""
    with spawned(function, *arguments, **env) as process:
        return output_of(process)


@contextlib.contextmanager
def _around_copies(hook):
    """Calls `hook("granted")` before each window is copied, and `hook("copied")` after."""

    def wrap(copy):
        def wrapped(*arguments, **options):
            hook("granted")
            result = copy(*arguments, **options)
            hook("copied")
            return result

        return wrapped

    with mock.patch.multiple(
        LocalTransport, send=wrap(LocalTransport.send), receive=wrap(LocalTransport.receive)
    ):
        yield


def at_step(step, action, window=1):
    """Run `action` once, on the thread that reaches this step of this process's `window`th copy."""
    lock, seen = threading.Lock(), []

    def hook(reached):
        with lock:
            seen.append(reached)
            is_due = reached == step and seen.count(step) == window
        if is_due:
            action()

    return _around_copies(hook)


class Hold:
    """Within `with`, the next copy in this process waits for `let_go`. Later ones pass."""

    def __init__(self, step="granted", window=1):
        self._reached, self._free = threading.Event(), threading.Event()
        self._patch = at_step(step, self._wait, window)

    def _wait(self):
        self._reached.set()
        assert self._free.wait(120)

    def wait_until_reached(self):
        assert self._reached.wait(60), "no copy began"

    def let_go(self):
        self._free.set()

    def __enter__(self):
        self._patch.__enter__()
        return self

    def __exit__(self, *error):
        self.let_go()
        self._patch.__exit__(*error)


def _stop_in(address, call, session, seed, count, step, window):
    tokens = tokens_for(seed, count)
    with (
        kvtier.Client(address, timeout=120) as client,
        at_step(step, lambda: signal.raise_signal(signal.SIGSTOP), window),
    ):
        cache = client.cache(SPEC, timeout=60)
        if call == "save":
            print(save(cache, session, tokens).stored)
        else:
            print(restore(cache, session, tokens).ready)


@contextlib.contextmanager
def stopped_worker(daemon, call, session, seed, count, step="granted", window=1):
    """A process under SIGSTOP in the middle of a "save" or a "restore" with `SPEC`."""
    with spawned(_stop_in, daemon.address, call, session, seed, count, step, window) as process:
        event = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert event.si_code == os.CLD_STOPPED, "the worker never reached that step"
        yield process


def resume(process):
    """How many tokens a stopped worker's call came to. A restore has checked their bytes."""
    process.send_signal(signal.SIGCONT)
    return int(output_of(process))


@contextlib.contextmanager
def within(seconds):
    """Tells a kept deadline from a hang. Give it several times what the call is allowed."""
    began = time.monotonic()
    yield
    assert time.monotonic() - began < seconds


def arenas(pid="self"):
    """The inodes of the arenas that a process has mapped or open."""
    proc = Path("/proc", str(pid))
    lines = (proc / "maps").read_text().splitlines()
    found = {int(line.split()[4]) for line in lines if "kvtier-arena" in line}
    for fd in (proc / "fd").iterdir():
        with contextlib.suppress(OSError):
            if "kvtier-arena" in os.readlink(fd):
                found.add(fd.stat().st_ino)
    return found
