"""UCX without RDMA, and kept to this machine."""

import contextlib
import os
from unittest import mock

TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
# NIXL takes only transports that notice a dead peer.
SHARED_MEMORY = {"UCX_TLS": "sm", "UCX_NET_DEVICES": "lo", "UCX_MM_ERROR_HANDLING": "y"}


@contextlib.contextmanager
def using(variables):
    """For the daemons and the clients that start inside."""
    with mock.patch.dict(os.environ, variables):
        yield
