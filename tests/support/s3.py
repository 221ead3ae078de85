"""S3 servers on loopback."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from kvtier_bench.s3_faults import FaultyProxy as FaultyProxy
from kvtier_bench.s3_server import moto_process

from tests.support.tls import free_port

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
def _running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def moto_server():
    """Yields the endpoint. moto accepts any keys."""
    with moto_process() as endpoint:
        with closing(client(endpoint)) as s3:
            s3.create_bucket(Bucket=BUCKET)
        yield endpoint


def _free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(free_port())
    return list(ports)


@contextmanager
def seaweedfs_server():
    """Yields the endpoint. It accepts only ACCESS_KEY and SECRET_KEY."""
    places = os.pathsep.join([str(Path(sys.prefix, "services", "bin")), os.environ["PATH"]])
    weed = shutil.which("weed", path=places)
    assert weed, "SeaweedFS is missing; run scripts/install-services.sh"
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    identity = {
        "name": "test",
        "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    with tempfile.TemporaryDirectory(prefix="weed-") as folder:
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            *(weed, "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-s3", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", f"-s3.config={folder}/s3.json"),
            *(f"-dir={folder}", "-volume.max=512", "-master.volumeSizeLimitMB=1024"),
            *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        endpoint, log = f"http://127.0.0.1:{ports['s3.port']}", Path(folder, "log")
        with (
            _removing_sockets(ports),
            log.open("wb") as output,
            _running(command, stdout=output, stderr=output, cwd=folder) as process,
            closing(client(endpoint)) as s3,
        ):
            deadline = time.monotonic() + 90
            while not _takes_writes(s3):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield endpoint


@contextmanager
def _removing_sockets(ports):
    """SeaweedFS puts one in /tmp for each gRPC port, and no flag moves them."""
    try:
        yield
    finally:
        for name, port in ports.items():
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


def _takes_writes(s3):
    with suppress(BotoCoreError, ClientError):
        s3.create_bucket(Bucket=BUCKET)
    with suppress(BotoCoreError, ClientError):
        # The first write passes at once. The next waits while a new master grows its volumes.
        for _ in range(4):
            s3.put_object(Bucket=BUCKET, Key="ready", Body=bytes(2**16))
        return True
    return False
