"""Runs the command that follows in namespaces of its own, where it may build a `Network`."""

import sys

from kvtier_bench.network.switch import isolate

isolate(sys.argv[1:])
