"""Which chunks leave a tier, and which are written to the next. `base` is the interface."""
