"""Publishes what kvtier holds as vLLM's KV events. Only `start` imports without them.

start       whether this engine has events, and for which of its layers
publisher   the thread, and its place beside the engine's own events
follower    the calls to the daemon, and the chunks that this engine knows of
announced   what routers have been told, block by block
blocks      vLLM's block hashes and event types

Routers key their indexes by the engine that published, and link a block to its parent by that
engine's hashes. So the events go through the engine's own publisher, and not from the daemon.
"""
