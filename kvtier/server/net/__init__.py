"""What the daemon listens on, and the connections of its workers."""
