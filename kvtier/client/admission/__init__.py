"""Slots: the tickets that `Cache.admit` returns, and the thread that keeps them alive."""
