"""Other daemons."""
