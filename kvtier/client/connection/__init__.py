"""What a client keeps between calls: its link to the daemon, leases and pending saves."""
