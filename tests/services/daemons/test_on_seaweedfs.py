"""The daemon-level tests that `make test-slow` runs on moto, here on a real store."""

from tests.s3.test_outages import *  # noqa: F403
from tests.s3.test_returning import *  # noqa: F403
from tests.s3.test_two_daemons import *  # noqa: F403
