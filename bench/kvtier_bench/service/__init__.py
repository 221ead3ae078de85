"""A whole chat service on loopback: `rig` starts it, and `demo` puts it through its claims."""
