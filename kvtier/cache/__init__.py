"""Which chunk is in which tier."""
