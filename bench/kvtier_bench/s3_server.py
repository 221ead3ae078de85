"""An S3 server on loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from kvtier_bench.errors import require
from kvtier_bench.peers.processes import free_ports, spawn

BUCKET = "kvtier-bench"
_MOTO = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def moto_server() -> Iterator[str]:
    require(bool(find_spec("moto")), "give --s3, or install moto[server] for a server on loopback")
    use_dummy_keys()
    with moto_process() as endpoint:
        boto3.session.Session().client("s3", endpoint_url=endpoint).create_bucket(Bucket=BUCKET)
        yield endpoint


def use_dummy_keys() -> tuple[str, str]:
    """For this process and its daemons, so that no real key is used or looked for."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    return "dummy", "dummy"


@contextlib.contextmanager
def moto_process() -> Iterator[str]:
    """Yields the endpoint. It has no bucket yet, and accepts any keys."""
    with subprocess.Popen(
        [sys.executable, "-c", _MOTO],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as server:
        try:
            port = server.stdout.readline().strip() if server.stdout else b""
            require(port.isdigit(), "moto did not start; install moto[server]")
            yield f"http://127.0.0.1:{int(port)}"
        finally:
            server.kill()


def find_program(name: str) -> str:
    """One that scripts/install-services.sh installs."""
    places = os.pathsep.join([str(Path(sys.prefix, "services", "bin")), os.environ.get("PATH", "")])
    found = shutil.which(name, path=places)
    require(found is not None, f"{name} is missing; run scripts/install-services.sh")
    return str(found)


@contextlib.contextmanager
def seaweedfs_process(
    bucket: str,
    keys: tuple[str, str],
    parent: Path | None = None,
    host: str = "127.0.0.1",
    enter: Sequence[str] = (),
) -> Iterator[str]:
    """Yields the endpoint. It has this bucket, and accepts only these keys.

    `enter` is a command that runs it on `host`.
    """
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    identity = {
        "name": "kvtier",
        "credentials": [{"accessKey": keys[0], "secretKey": keys[1]}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    endpoint = f"http://{host}:{ports['s3.port']}"
    with contextlib.ExitStack() as cleanup:
        # SeaweedFS puts a socket in /tmp for each gRPC port, and no flag moves them.
        for name, port in ports.items():
            left = Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock")
            cleanup.callback(left.unlink, missing_ok=True)
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="weed-", dir=parent))
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            *(*enter, find_program("weed"), "server", "-master.telemetry=false", "-s3"),
            *(f"-{flag}={host}" for flag in ("ip", "ip.bind", "s3.ip.bind")),
            *("-s3.port.iceberg=0", f"-s3.config={folder}/s3.json", f"-dir={folder}"),
            *("-volume.max=512", "-master.volumeSizeLimitMB=1024"),
            *(f"-{part}.localSocket={part}.sock" for part in ("filer", "s3")),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        server = cleanup.enter_context(spawn("SeaweedFS", command))
        cleanup.callback(server.kill)
        config = Config(
            retries={"total_max_attempts": 1},
            read_timeout=20,
            request_checksum_calculation="when_required",
        )
        session = boto3.session.Session(*keys, region_name="us-east-1")
        with contextlib.closing(session.client("s3", endpoint_url=endpoint, config=config)) as s3:
            next(None for _ in server.waiting() if _takes_writes(s3, bucket))
        yield endpoint


def _takes_writes(s3: Any, bucket: str) -> bool:
    with contextlib.suppress(BotoCoreError, ClientError):
        s3.create_bucket(Bucket=bucket)
    with contextlib.suppress(BotoCoreError, ClientError):
        # The first write passes at once. The next waits while a new master grows its volumes.
        for _ in range(4):
            s3.put_object(Bucket=bucket, Key="ready", Body=bytes(2**16))
        return True
    return False
