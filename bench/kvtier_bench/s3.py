"""Restores from S3 beside plain boto3, and restores from host memory while S3 hangs.

boto3 gets the same objects with the better of 4 and 16 threads. For the hang, two daemons take
turns, and a relay in front of one's S3 stops passing bytes while it has uploads under way.
"""

import contextlib
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config

from kvtier.tiers.bucket import parse_url
from kvtier_bench.daemon import launch
from kvtier_bench.errors import BenchError, require
from kvtier_bench.report import Progress, Table, milliseconds
from kvtier_bench.s3_relay import Relay
from kvtier_bench.s3_server import moto_server
from kvtier_bench.stats import Series, timed
from kvtier_bench.swap import Case
from kvtier_bench.worker import Worker

_THREAD_COUNTS = (4, 16)
_HANG_SAMPLES = 3


def run(
    case: Case,
    repeats: int,
    folder: Path,
    progress: Progress,
    url: str | None,
    endpoint: str | None,
) -> list[dict[str, Any]]:
    """Without `url`, it starts moto. It writes only under a new prefix, and removes that."""
    with contextlib.ExitStack() as cleanup:
        if url is None:
            url, endpoint = "s3://kvtier-bench", cleanup.enter_context(moto_server())
        try:
            bucket, prefix = parse_url(f"{url.rstrip('/')}/bench-{uuid.uuid4().hex}")
        except ValueError:
            raise BenchError("--s3 is not of the form s3://BUCKET/PREFIX") from None
        config = Config(max_pool_connections=64, request_checksum_calculation="when_required")
        client = boto3.session.Session().client("s3", endpoint_url=endpoint, config=config)
        settings: dict[str, object] = {"host_memory": case.tier_bytes, "disk_size": 0}
        settings |= {"s3": f"s3://{bucket}/{prefix}", "s3_compression": "off", "policy": "lru"}
        progress(f"restore from S3: {repeats} rounds")
        with (
            launch(folder, **settings, s3_endpoint=endpoint or "") as daemon,
            daemon.client() as ours,
        ):
            cleanup.callback(_remove, client, bucket, prefix)
            worker, series = Worker(ours.cache(case.spec), case.tokens), Series()
            worker.save(context := worker.fresh())
            daemon.move(context.session_id, "s3")
            keys = _keys(client, bucket, prefix + "kv/v1/chunks/")
            for _ in range(repeats):
                daemon.move(context.session_id, "s3")
                limit = min(_get_all(client, bucket, keys, threads) for threads in _THREAD_COUNTS)
                series.add(worker.restore(context, "s3").seconds, limit)
        rows = [_row("restore from S3", "parallel boto3 GETs", series, case)]
        if endpoint and endpoint.startswith("http://"):
            progress("restore from host while S3 hangs")
            hung = _while_hung(case, repeats, folder, settings, endpoint)
            rows.append(_row("restore from host, S3 hanging", "the same, S3 well", hung, case))
        else:
            progress("the hang is skipped: it takes a plain http:// endpoint to relay")
    return rows


def table(rows: Sequence[dict[str, Any]]) -> Table:
    return Table(
        ("path", "samples", "p50 ms", "GB/s", "beside", "its GB/s", "speed ratio"),
        [
            (
                row["path"],
                row["samples"],
                milliseconds(row["p50_seconds"]),
                f"{row['gb_per_second']:.2f}",
                row["limit"],
                f"{row['limit_gb_per_second']:.2f}",
                f"{row['ratio']:.2f}",
            )
            for row in rows
        ],
        f"Uncompressed. boto3 gets the better of {' and '.join(map(str, _THREAD_COUNTS))} threads.",
    )


def _row(path: str, limit: str, series: Series, case: Case) -> dict[str, Any]:
    return {"path": path, "limit": limit} | series.throughput(case.size_bytes)


def _keys(client: Any, bucket: str, prefix: str) -> list[str]:
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    return [item["Key"] for page in pages for item in page.get("Contents", [])]


def _remove(client: Any, bucket: str, prefix: str) -> None:
    for key in _keys(client, bucket, prefix):
        client.delete_object(Bucket=bucket, Key=key)


def _get_all(client: Any, bucket: str, keys: list[str], threads: int) -> float:
    def get(key: str) -> int:
        return len(client.get_object(Bucket=bucket, Key=key)["Body"].read())

    with ThreadPoolExecutor(threads) as pool:
        return timed(lambda: sum(pool.map(get, keys)))[1].seconds


def _while_hung(
    case: Case, repeats: int, folder: Path, settings: dict[str, object], endpoint: str
) -> Series:
    """Two daemons take turns. One's S3 has stopped answering, with uploads under way."""
    series = Series()
    with contextlib.ExitStack() as cleanup:
        relay = cleanup.enter_context(contextlib.closing(Relay(endpoint)))
        pairs = []
        for its_endpoint in (endpoint, relay.endpoint):
            daemon = cleanup.enter_context(launch(folder, **settings, s3_endpoint=its_endpoint))
            cache = cleanup.enter_context(daemon.client()).cache(case.spec)
            worker = Worker(cache, case.tokens)
            worker.save(context := worker.fresh())
            daemon.flush()
            worker.restore(context, "host")
            pairs.append((worker, context))
        (well, well_context), (hung, hung_context) = pairs
        relay.flowing.clear()
        hung.save(hung.fresh())
        for _ in range(_HANG_SAMPLES * repeats):
            normal_seconds = well.restore(well_context, "host").seconds
            series.add(hung.restore(hung_context, "host").seconds, normal_seconds)
        require(daemon.status().tiers["s3"].pending_writes > 0, "S3 did not hang")
    return series
