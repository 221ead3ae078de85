"""A plan in words, tables and plots."""
