"""Starts kvtier's commands by forking an interpreter that has already done their imports.

Each is a real process, running the real entry point. The imports are most of a daemon's start,
and the tests start hundreds of daemons.
"""

import contextlib
import functools
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

_PRELOADED = (
    "kvtier.cli.admin",
    "kvtier.cli.serve",
    "kvtier.server.app",
    "kvtier.server.assembly.bucket",
)
_lock = threading.Lock()


class Process:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, pid, exit_file):
        self.pid, self.returncode, self._exit_file = pid, None, exit_file

    def poll(self):
        if self.returncode is None and self._exit_file.exists():
            self.returncode = int(self._exit_file.read_text())
        return self.returncode

    def wait(self, timeout=120):
        end = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > end:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", __file__], **pipes, start_new_session=True)


def launch(command, env, stdout, stderr):
    """`command` is a Python script and its arguments, or Python with a script or -c.

    `stdout` and `stderr` are paths to append to. Any other command starts in the usual way.
    """
    command = [str(part) for part in command]
    if command[0] == sys.executable and command[1] != "-m":
        command = command[1:]
    elif Path(command[0]).name not in ("kvtier", "kvtier-admin"):
        with stdout.open("a") as out, stderr.open("a") as err:
            return subprocess.Popen(command, env=env, stdout=out, stderr=err)
    exit_file = stdout.with_name(f"exit-{time.monotonic_ns()}")
    request = [command, dict(env), os.getcwd(), str(stdout), str(stderr), str(exit_file)]
    with _lock:
        server = _server()
        server.stdin.write(json.dumps(request).encode() + b"\n")
        server.stdin.flush()
        return Process(int(server.stdout.readline()), exit_file)


def _serve():
    """Returns only in a forked process, with what that is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        *request, exit_file = json.loads(line)
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not (pid := os.fork()):
            return request
        os.write(1, b"%d\n" % pid)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with contextlib.suppress(OSError):
            Path(exit_file + "~").write_text(str(code))
            os.rename(exit_file + "~", exit_file)
        os._exit(0)
    # The tests are over. The group is this server's own, and holds only what it started.
    return os.killpg(0, signal.SIGKILL)


def _run(command, env, folder, stdout, stderr):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), number)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    if command[0] == "-c":
        sys.argv = ["-c", *command[2:]]
        sys.path.insert(0, folder)
        exec(command[1], {"__name__": "__main__"})
    else:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    for name in _PRELOADED:
        importlib.import_module(name)
    _run(*_serve())
