import pytest

from tests.real_engines.vllm.offline import Engines


@pytest.fixture(scope="module")
def engines():
    with Engines() as engines:
        yield engines
