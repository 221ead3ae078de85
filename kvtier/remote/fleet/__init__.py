"""A node among others: the directory, membership, routing and drains."""
