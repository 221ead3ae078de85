"""Threads, locks and clean-up for code that may run on a worker's main thread.

A signal handler runs there, and what it raises, such as `KeyboardInterrupt`, is an *interrupt*.
CPython lets one in at the start of a Python function, after a call into C, and at the end of a
loop's body. So `with` is safe for a lock, which is written in C, but not for a context manager
that is written in Python, as `threading.Condition` and all that builds on it are.
"""
