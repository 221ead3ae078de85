"""What kvtier's own engine connectors use beyond the public API."""
