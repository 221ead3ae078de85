"""What to keep, move or drop. Pure: the clock is passed in.

Where chunks are     index, placement
Which of them leave  eviction; shares between tenants, and a drive's write budget
What that costs      costs; explain
Who gets a slot      admission
"""
