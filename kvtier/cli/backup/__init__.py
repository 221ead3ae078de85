"""`export` and `import`, and the file that they share."""
