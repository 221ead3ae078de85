"""`plan` and `simulate`. The arithmetic is in `kvtier.planning`."""
