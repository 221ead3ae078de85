"""kvtier beside SGLang's file backends. `on_cpu` and `pools` run in SGLang's environment.

The backends take turns. `fast_file` has four read threads, and neither file backend has a checksum
or a quota. A write returns once the bytes are in kvtier's host tier, or in the page cache. A read
includes its lookup, and every byte is compared afterwards. For a read from the drive, the files
have left the page cache, and kvtier reads an older context into a full host tier.
"""
