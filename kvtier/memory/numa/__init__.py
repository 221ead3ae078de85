"""NUMA nodes: which there are, how the host tier is split over them, and where a worker is."""
