"""What to keep, move or drop. Pure: the clock is passed in.

The index        index, placement, shares
The policies     base, factory, settings; learned, lru, threshold
The cost model   costs, fit, profiles; plan, explain
Who gets a slot  admission
"""
