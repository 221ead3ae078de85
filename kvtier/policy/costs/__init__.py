"""The cost model: what loading and recomputing take, and so the best way to restore."""
