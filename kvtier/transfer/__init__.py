"""One save or one restore."""
