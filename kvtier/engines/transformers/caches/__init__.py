"""A model's cache as kvtier sees it: runs of tokens, and state at a position.

`layout` says which part of a cache is which, `live` builds a cache from such parts and takes it
apart again, and `probe` learns a layout by running the model. Nothing here calls the daemon.
"""
