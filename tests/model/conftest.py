import pytest

from tests.support import s3


@pytest.fixture(scope="session")
def endpoint():
    with s3.moto_server() as endpoint:
        yield endpoint
