"""A model's KV, state and weights, worked out from its config. `find` is the way in.

The config      config, families, layout, precision
Each layer      attention, recurrent, weights
The result      architecture

Where engines differ, the bytes are vLLM's.
"""
