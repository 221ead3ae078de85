"""The directory, and peers as one more source for the store."""
