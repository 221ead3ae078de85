"""Access to an S3 bucket, for the s3 tier and for the histories that daemons share."""

from kvtier.tiers.bucket.bucket import Bucket, Fetched, Listed
from kvtier.tiers.bucket.errors import BucketError, ObjectMissing, PreconditionFailed
from kvtier.tiers.bucket.retries import RetryPolicy
from kvtier.tiers.bucket.url import parse_url

__all__ = [
    "Bucket",
    "BucketError",
    "Fetched",
    "Listed",
    "ObjectMissing",
    "PreconditionFailed",
    "RetryPolicy",
    "parse_url",
]
