"""A model's KV, state and weights, worked out from its config. `find` is the way in.

The config      config, families, layout, precision
Each layer      attention, recurrent, weights
The result      architecture

Where engines differ, the bytes are vLLM's. tests/real_engines/planning compares them with vLLM's
cache specs and with transformers' caches, and names each difference between the two.

A window bounds what a GPU holds and a restore loads, but a tier stores every token, since a hit
may end anywhere. Tensor ranks divide KV, state and weights by whole heads, and with too few heads
each holds a copy. A tier stores the copies too, unless all KV is latent and nothing is recurrent.

A config of an unknown type is planned as ordinary attention, with a warning. If one of its fields
hints at other rules, like `mamba_d_state`, it is refused by that name.
"""
