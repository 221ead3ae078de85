"""One save or restore, from its checked arguments to its result."""
