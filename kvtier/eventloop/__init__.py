"""What runs on the daemon's loop without holding it up: periodic jobs, long walks and waits."""
