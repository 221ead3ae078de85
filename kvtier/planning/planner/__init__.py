"""The capacity planner. `capacity` is the way in.

What is asked     inputs, workload, recorded
The arithmetic    sizing, worker, tiering, snapshots, retention, queueing
The answer        results, caveats, summary, report, plots
"""
