import asyncio

import pytest

from tests.history.rig import Rig


@pytest.fixture
def run(tmp_path):
    async def run(test):
        rig = Rig(tmp_path / "sessions")
        rig.open()
        try:
            await test(rig)
        finally:
            rig.journal.close()

    return lambda test: asyncio.run(run(test))
