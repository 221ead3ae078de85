"""The capacity planner. `capacity` is the way in.

What is asked     inputs, catalog, workload, recorded
One worker        worker, tiering, snapshots, retention, queueing
The fleet         search, sizing
The answer        results, output
"""
