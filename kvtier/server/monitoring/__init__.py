"""Metrics, logs, and the overview that the status page and `kvtier-admin top` show."""
