"""The caller's end of the daemon's calls. Callers use `channel.Channel`.

call, reaper    one gRPC call, and how it ends
call_sockets    a worker's faster way for the same calls (`call_frames`), which `call_route` opens
"""
