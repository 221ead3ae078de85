"""Keeps the daemon from learning how fast a model is.

It could then rightly have a tiny one recompute, or go without a snapshot, depending on the load.
"""

import contextlib
from unittest import mock

from kvtier import Cache
from kvtier.client.connection.prefill_reporter import PrefillReporter


@contextlib.contextmanager
def untimed():
    with mock.patch.object(PrefillReporter, "add"), mock.patch.object(Cache, "report"):
        yield
