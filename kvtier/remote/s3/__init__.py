"""Calls to the bucket, and the KV and epochs in it."""
