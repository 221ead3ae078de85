"""Fits the planner to a service that runs, from the gateway's request log.

`log` reads the requests, `timing` fits a worker's speeds to them, `fit` adds the workload and the
tiers' hits, and `file` holds the result for `plan --calibration`. Nothing here sends a request.
"""
