import pytest

from tests.s3.fixtures import bucket, node, proxy  # noqa: F401
from tests.support.admin import admin_of  # noqa: F401
from tests.support.s3 import moto_server


@pytest.fixture(scope="session")
def endpoint():
    with moto_server() as endpoint:
        yield endpoint
