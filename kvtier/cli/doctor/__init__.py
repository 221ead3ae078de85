"""`kvtier doctor`: tries what a daemon and its workers will need, with their own code."""
