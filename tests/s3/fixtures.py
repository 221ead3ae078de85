"""Daemons on one bucket. The `endpoint` fixture decides which server holds it."""

from contextlib import closing, suppress

import pytest
from botocore.exceptions import ClientError

from tests.support import s3


class Prefix:
    """A test's own prefix, as plain boto3 sees it."""

    def __init__(self, client):
        self.url = s3.fresh_url()
        self._client = client
        self._root = self.url.removeprefix(f"s3://{s3.BUCKET}/") + "/"

    def sizes(self, prefix=""):
        # moto's listing can fail if it meets a delete.
        with suppress(ClientError):
            return self._sizes(prefix)
        return self._sizes(prefix)

    def _sizes(self, prefix):
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=s3.BUCKET, Prefix=self._root + prefix
        )
        items = (item for page in pages for item in page.get("Contents", []))
        return {item["Key"].removeprefix(self._root): item["Size"] for item in items}

    def chunks(self):
        return sorted(self.sizes("kv/v1/chunks/"))

    def get(self, name):
        return self._client.get_object(Bucket=s3.BUCKET, Key=self._root + name)["Body"].read()

    def put(self, name, data):
        self._client.put_object(Bucket=s3.BUCKET, Key=self._root + name, Body=data)


@pytest.fixture
def bucket(endpoint):
    with closing(s3.client(endpoint)) as client:
        yield Prefix(client)


@pytest.fixture
def proxy(endpoint):
    with s3.FaultyProxy(endpoint) as proxy:
        yield proxy


@pytest.fixture
def node(make_daemon, bucket, endpoint):
    """Starts a daemon with an empty disk. It polls seldom, so that tests decide what it knows."""

    def start(**settings):
        shared = {"s3": bucket.url, "s3_endpoint": endpoint, "s3_poll": "1h"}
        return make_daemon(**shared | settings).start()

    return start
