"""The default policy. `policy` is the way in.

`reuse` describes each request by its `features` and sorts its chunks into a `cohort`. `hazard`
learns from a `sample` of requests how soon each kind returns, with two models whose errors differ:
`factors` and `mixture`. `leaves` finds the chunk that is worth least by that.
"""
