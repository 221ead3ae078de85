"""A worker's tensors, checked against its spec and described for the copy engine."""
