"""What passes between a worker and a daemon, or between daemons. It keeps no state of the cache.

    address, deadline   where a daemon listens, and when a call must be over
    messages, status    kvtier's types and errors as protobuf messages and gRPC statuses
    forks               holds a fork back while a thread is where that would harm the child
    filter_socket       how a local worker gets the filter that spares it the call for a miss
    v1/                 the generated stubs
    rpc/                the caller's end of the calls, which decide what moves
    transports/         the worker's end of each way that KV moves, and what travels on it
    sockets/            the one socket layer under the transports and the daemon's servers
    security/           tokens and TLS files, for both ends

The daemon's end of each transport is in `kvtier.server.net`.
"""
