"""Moves KV with NIXL, and so over RDMA. A bulk socket still says what moves, and when it has.

agent     NIXL itself
staging   the end that asks: a trusted worker, or a node that fetches from a peer
frames    what the two ends say on their socket

server/net/nixl.py is the other end. It starts every transfer, between its arena and a buffer that
the asking end has registered. So no key to an arena ever leaves its daemon.

A transfer can't be called back. Each end therefore sets aside the memory of one that has not ended:
the daemon its pages until NIXL reports the end, and the asking end its buffer for good.
"""
