"""The contract of every tier, on a real GPU."""

from contextlib import closing

import pytest
import torch

from kvtier.memory.gpu.devices import device_uuids
from tests.tiers.contract import CAPACITY_BYTES, Contract
from tests.tiers.pool import CopyingGpuTier

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


class TestContract(Contract):
    @pytest.fixture
    def tier(self):
        with closing(CopyingGpuTier(device_uuids()[0], CAPACITY_BYTES)) as tier:
            yield tier
