"""Tries a call to a bucket again, within bounds. botocore would not retry a body cut short."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from kvtier.threads.breaker import Breaker
from kvtier.threads.outage import Outage
from kvtier.tiers.bucket.errors import BucketError, ObjectMissing, translate

T = TypeVar("T")


@dataclass(frozen=True)
class RetryPolicy:
    connect_seconds: float = 2.0
    read_seconds: float = 5.0
    """The longest wait for the next byte."""
    attempts: int = 3
    retry_seconds: float = 8.0
    """No attempt begins later than this after the first."""
    backoff_seconds: float = 0.1
    slowest_bytes_per_second: float = 256 * 2**10
    """A download fails when it falls `read_seconds` behind this."""
    breaker_failures: int = 6
    breaker_seconds: float = 5.0
    renewal_seconds: float = 5.0
    """While the keys are refused, they are read anew this often."""
    cleaning_seconds: float = 1.0
    """How long an old version waits to be removed."""


class Retries:
    def __init__(self, policy: RetryPolicy, outage: Outage, *, logs_refusals: bool) -> None:
        self.breaker = Breaker(policy.breaker_failures, policy.breaker_seconds)
        self._outage, self._logs_refusals = outage, logs_refusals
        self._policy = policy

    def call(self, what: str, attempt: Callable[[], T]) -> T:
        policy = self._policy
        deadline, attempts = time.monotonic() + policy.retry_seconds, 0
        while self.breaker.admit():
            attempts += 1
            try:
                result = attempt()
            except BucketError as error:
                failure = error
            except KeyError as error:
                failure = BucketError(f"{what} failed: the answer lacks {error}", "Malformed")
            # botocore lets out whatever its parsers and its sources of keys raise.
            except Exception as error:  # noqa: BLE001
                failure = translate(error, what)
            else:
                self._answered()
                return result
            # These say something about one request, and come from a bucket that works.
            is_answer = isinstance(failure, ObjectMissing) or failure.status in (409, 412, 416)
            if is_answer:
                self._answered()
            else:
                self.breaker.failed(str(failure))
            pause_seconds = policy.backoff_seconds * 2**attempts * random.uniform(0.25, 0.75)
            if (
                not failure.is_transient
                or attempts >= policy.attempts
                or time.monotonic() + pause_seconds > deadline
                or self.breaker.is_tripped
            ):
                raise failure if is_answer else self._logged(failure)
            time.sleep(pause_seconds)
        reason = f"{what} was not tried, since {self.breaker.last_failure}"
        raise self._logged(BucketError(reason, "Paused"))

    def _logged(self, failure: BucketError) -> BucketError:
        if self._logs_refusals or (failure.is_transient and failure.code != "Paused"):
            self._outage.failed(f"{failure}; {failure.remedy}" if failure.remedy else str(failure))
            failure.is_logged = True
        return failure

    def _answered(self) -> None:
        self.breaker.succeeded()
        self._outage.succeeded()
