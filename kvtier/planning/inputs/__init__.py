"""Requests to plan for: traces as people save them, and made-up ones.

`containers` gives the rows of any kind of file, `columns` says what their fields mean, and `trace`
makes requests of them, with `cells`, `times` and `blocks`.
"""
