from contextlib import closing

import pytest

from kvtier.tiers.disk import DiskTier
from kvtier.tiers.s3 import S3Tier
from tests.memory import late_device
from tests.tiers.contract import CAPACITY_BYTES, Contract
from tests.tiers.pool import CopyingGpuTier

# Each maker gets pytest's `request`, to ask for the fixtures that it needs.
TIERS = {
    "disk": lambda request: DiskTier([request.getfixturevalue("tmp_path")], CAPACITY_BYTES),
    "two drives": lambda request: DiskTier(
        [request.getfixturevalue("tmp_path") / name for name in "ab"], 35 * 2**20
    ),
    "gpu": lambda request: CopyingGpuTier(request.getfixturevalue("late_uuid"), CAPACITY_BYTES),
    "s3": lambda request: S3Tier(request.getfixturevalue("bucket"), CAPACITY_BYTES),
}


@pytest.fixture
def late_uuid():
    with late_device.installed() as platform:
        yield platform.uuids()[0]


class TestContract(Contract):
    @pytest.fixture(params=TIERS)
    def tier(self, request):
        with closing(TIERS[request.param](request)) as tier:
            yield tier
