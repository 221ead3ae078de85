"""KV straight from the other nodes of a fleet, and what they ask of this one."""
