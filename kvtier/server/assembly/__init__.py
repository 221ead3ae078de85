"""Builds the daemon from its settings, from the bottom up.

`core` calls `tiers`, and `bucket` and `fleet` where they are set. `services` puts the gRPC services
and the listeners on top. What it returns is for `app` and for tests: no part is handed all of it.
"""
