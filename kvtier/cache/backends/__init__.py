"""The tiers below host memory: their reads, and the writes and deletes that they are behind on."""
