"""Daemons whose clocks are wrong, and which may run on another host of a `Network`."""

import ctypes
import sys
from pathlib import Path

from kvtier_bench.network import skewed

from kvtier.cli import serve


def skew(daemon, ahead_seconds, host=""):
    """Before its start."""
    set_clock(daemon, ahead_seconds)
    code = f"from {__name__} import main; main({str(daemon.folder / 'clock')!r}, {host!r})"
    daemon.command = [sys.executable, "-c", code, "serve"]


def set_clock(daemon, ahead_seconds):
    skewed.set_skew(daemon.folder / "clock", ahead_seconds)


def main(clock, host):
    if host:
        # Not by nsenter, which would lose the launcher's imports.
        with Path("/run/netns", host).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    skewed.skew(Path(clock))
    serve.main()
