"""The capacity planner. `capacity` is the way in.

What is asked     inputs, catalog, workload, recorded
One worker        worker, tiering, snapshots, retention, queueing
The fleet         search, sizing
The answer        results, output

tests/planning/planner compares the closed forms with simulations that share none of their
arithmetic. Near saturation the queue is optimistic, which the redundancy has to cover.
"""
