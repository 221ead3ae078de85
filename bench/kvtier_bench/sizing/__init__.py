"""The planner against a real service: calibrated at one load, it predicts three others.

The service is the demo's gateway, engines and daemons, with a small random model and only a host
tier, so small that the hit ratio falls as the load rises. The first load keeps the engines in
prefill for about a quarter of the time, and the goal is 2.5 times its p90 time to the first token.
`kvtier-admin calibrate` reads that load's log, and `kvtier-admin plan` gives the load at which the
goal breaks and the hit ratios at 0.75, 0.9 and 1.1 times that. Only then do those loads run, with
other conversations. If the last of them keeps the goal, higher ones follow until one breaks it.

The first fifth of each load warms the caches and is not counted. The measured limit is where the
logarithm of the p90 crosses the goal, on the line between the loads on either side.
"""
