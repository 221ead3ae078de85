"""What engines need in order to publish KV events. events.proto has the protocol.

It runs on the daemon's loop, and costs nothing until an engine first calls. Nothing here is
written to disk: after a restart of the daemon, the engines describe their chunks again.
"""
