"""The S3 tier. docs/internals/formats.md describes its objects."""

from kvtier.tiers.s3.tier import S3Tier

__all__ = ["S3Tier"]
