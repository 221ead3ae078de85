"""S3 servers on loopback."""

import uuid
from contextlib import closing, contextmanager, suppress

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError
from kvtier_bench.s3_faults import FaultyProxy as FaultyProxy
from kvtier_bench.s3_server import moto_process, seaweedfs_process

BUCKET = "kvtier-test"
ACCESS_KEY, SECRET_KEY = "dummy", "dummy-secret"


def client(endpoint):
    """Plain boto3, to set up and inspect a bucket behind kvtier's back."""
    config = Config(
        retries={"total_max_attempts": 1},
        read_timeout=20,
        request_checksum_calculation="when_required",
    )
    return boto3.session.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
        "s3", endpoint_url=endpoint, config=config
    )


def fresh_url():
    """A prefix that no other test uses, in the bucket that each server starts with."""
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


def error_answer(status, code, message=""):
    """For `FaultyProxy.stand_in`."""
    return status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


class OwnBucket:
    """A bucket for a test that changes its settings, as plain boto3 sees it."""

    def __init__(self, s3, **options):
        self.s3, self.name = s3, f"kvtier-{uuid.uuid4().hex}"
        self.url = f"s3://{self.name}"
        s3.create_bucket(Bucket=self.name, **options)

    def set_versioning(self, status):
        self.s3.put_bucket_versioning(Bucket=self.name, VersioningConfiguration={"Status": status})

    def put(self, key, data):
        return self.s3.put_object(Bucket=self.name, Key=key, Body=data)

    def delete(self, key):
        self.s3.delete_object(Bucket=self.name, Key=key)

    def versions(self):
        """For each key, the bytes of all its versions. A delete marker is None."""
        found = {}
        for page in self.s3.get_paginator("list_object_versions").paginate(Bucket=self.name):
            for item in page.get("Versions", []):
                at = {"Bucket": self.name, "Key": item["Key"], "VersionId": item["VersionId"]}
                data = b"removed since the listing"
                with suppress(ClientError):
                    data = self.s3.get_object(**at)["Body"].read()
                found.setdefault(item["Key"], []).append(data)
            for item in page.get("DeleteMarkers", []):
                found.setdefault(item["Key"], []).append(None)
        return found


@contextmanager
def moto_server():
    """Yields the endpoint. moto accepts any keys."""
    with moto_process() as endpoint:
        with closing(client(endpoint)) as s3:
            s3.create_bucket(Bucket=BUCKET)
        yield endpoint


def seaweedfs_server():
    """Yields the endpoint. It accepts only ACCESS_KEY and SECRET_KEY."""
    return seaweedfs_process(BUCKET, (ACCESS_KEY, SECRET_KEY))
