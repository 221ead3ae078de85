"""boto3's client for one prefix of a bucket. It takes up keys that have been renewed."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import boto3
from botocore.config import Config

from kvtier.core.errors import StartupError
from kvtier.threads.outage import Outage
from kvtier.tiers.bucket.clock import BucketClock
from kvtier.tiers.bucket.errors import STALE_KEYS, BucketError, translate
from kvtier.tiers.bucket.retries import Retries, RetryPolicy
from kvtier.tiers.bucket.url import check_endpoint, parse_url

_CONNECTIONS = 96

T = TypeVar("T")
log = logging.getLogger(__name__)


class S3Client:
    """`s3` is replaced when the keys are, so take it anew for each attempt."""

    def __init__(self, url: str, endpoint: str | None, policy: RetryPolicy) -> None:
        try:
            self.name, self.prefix = parse_url(url)
        except ValueError as error:
            raise StartupError(f"s3: {error}") from None
        try:
            self._endpoint = check_endpoint(endpoint) if endpoint else None
        except ValueError as error:
            raise StartupError(f"s3_endpoint: {error}") from None
        self.url = f"s3://{self.name}/{self.prefix}"
        self.clock = BucketClock()
        self.outage = Outage(log, "S3", "local tiers serve, and what it lacks will be sent later")
        self._policy = policy
        self._renewing = threading.Lock()
        self._renewed_at = -math.inf
        # At the debug level botocore logs each request's headers, session token included.
        logging.getLogger("botocore").setLevel(logging.WARNING)
        # It warns of each failed refresh, with a traceback and all that a credential_process said.
        logging.getLogger("botocore.credentials").setLevel(logging.ERROR)
        try:
            self.s3, self._key_source = self._connect()
        except Exception as error:  # noqa: BLE001
            failure = translate(error, f"reading the AWS settings for {self.url}")
            advice = "check the AWS_* variables, the AWS config file and s3_endpoint"
            raise StartupError(f"{failure}; {failure.remedy or advice}") from None

    def _connect(self) -> tuple[Any, str | None]:
        """A client, and the kind of place in which it found its keys."""
        config = Config(
            connect_timeout=self._policy.connect_seconds,
            read_timeout=self._policy.read_seconds,
            retries={"total_max_attempts": 1},
            max_pool_connections=_CONNECTIONS,
            # Some compatible stores mistake boto3's default checksums for part of the object.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"addressing_style": "path"} if self._endpoint else {},
        )
        session = boto3.session.Session()
        client = session.client("s3", endpoint_url=self._endpoint, config=config)
        client.meta.events.register("before-call.s3", self._note_start)
        client.meta.events.register("after-call.s3", self._read_date)
        keys = session.get_credentials()
        return client, keys.method if keys else None

    def _note_start(self, context: dict[str, Any], **_: object) -> None:
        context["kvtier_began_at"] = time.monotonic()

    def _read_date(self, http_response: Any, context: dict[str, Any], **_: object) -> None:
        self.clock.observe(http_response.headers, time.monotonic() - context["kvtier_began_at"])

    def renew(self) -> None:
        """boto3 reads a credentials file once, and would never see the new keys in it."""
        with self._renewing:
            if time.monotonic() - self._renewed_at < self._policy.renewal_seconds:
                return
            self._renewed_at = time.monotonic()
        with suppress(Exception):  # The next refusal brings another try.
            client, source = self._connect()
            # While a file is being rewritten, the search may end at another identity.
            if self._key_source in (None, source):
                client, self.s3, self._key_source = self.s3, client, source
            client.close()

    def close(self) -> None:
        self.s3.close()


class S3Caller:
    """Calls through a client. Those of one connection fail and pause together."""

    def __init__(self, client: S3Client, policy: RetryPolicy, *, logs_refusals: bool) -> None:
        """Without `logs_refusals`, what waiting won't mend is the caller's to report."""
        self.name, self.prefix, self.url = client.name, client.prefix, client.url
        self.retries = Retries(policy, client.outage, logs_refusals=logs_refusals)
        self._client = client

    @property
    def s3(self) -> Any:
        return self._client.s3

    def at(self, key: str) -> dict[str, str]:
        return {"Bucket": self.name, "Key": self.prefix + key}

    def call(self, verb: str, key: str, attempt: Callable[[], T]) -> T:
        try:
            return self.retries.call(f"{verb} {self.url}{key}", attempt)
        except BucketError as error:
            if error.code in STALE_KEYS:
                self._client.renew()
            raise
