"""Counts what came of each request, and says why one missed.

A turn's calls leave notes in `RecentLog`, through `LogWriter`: what a read found, and what a save
stored. That is all that the hot path pays. A moment later the engine reports the request's outcome,
and `OutcomesService` joins it to its read, gives each computed token a reason and moves the
counters. Only when an admin asks does `Diagnosis` compare the request with the earlier ones.

All of it is in memory, on the daemon's loop. No tenant's notes are ever read for another.
"""
