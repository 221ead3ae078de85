"""The benchmark harness, installed as kvtier-bench.

daemon gives `launch(folder, **settings)`, and rigged a daemon whose drives' speed and clock the
benchmark sets. worker and geometries give fresh contexts, and saves and restores that are timed and
checked. limits and files give the memcpy and O_DIRECT limits and a cold page cache. stats pairs
each sample with its limit. report, plots and options give the output and the common flags.

A command is a module with a `run` function, and a function in cli.py that hands its results to
`Report.finish`. A target is a function that takes a `Run` and yields `Row`s, entered in
`targets.TARGETS`. Its sizes go in `Sizes`, and tiny ones in `SMOKE`. A part of `server` takes a
`Rig` and yields `Row`s. Daemons ignore the user's KVTIER_* variables, and have no write budget.
"""
