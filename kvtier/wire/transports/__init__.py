"""The worker's end of each way that KV moves. `connector` opens the fastest `base.Transport`.

local     shared memory, with a Unix socket for its file descriptor (`local_frames`)
remote    the daemon copies for the worker, by one of:
  bulk      TCP or TLS sockets (`bulk_frames`), which may leave the payload to NIXL (`wire/nixl`)
  streams   gRPC streams, where no bulk socket can be reached
staging   cuts a window into what these two send at once
inline    a small window of a worker with bulk sockets, which travels with a call
"""
