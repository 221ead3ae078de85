"""Keeps histories in step with the bucket, and so with other daemons."""
