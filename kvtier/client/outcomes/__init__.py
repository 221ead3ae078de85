"""Tells the daemon where each request's prompt tokens came from.

An engine hands one `Outcome` for each request to the client's `OutcomeReporter`, which never waits
and never raises. For a program that calls `Cache.restore` itself, `RestoreOutcomes` does that.
"""
