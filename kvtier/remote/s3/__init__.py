"""What daemons share through a bucket: histories, epochs and chunks."""
