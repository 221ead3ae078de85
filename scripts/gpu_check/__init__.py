"""Runs every check that needs a GPU, each in a process of its own, and writes one report.

It starts before kvtier is built and must outlive a broken CUDA, so it needs the standard library
alone. A stage's process appends its findings to a file of events, one JSON object a line.
"""
