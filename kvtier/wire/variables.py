"""The variables that a client reads, with what docs/settings.md says of each."""

CLIENT_VARIABLES = {
    "KVTIER_ADDRESS": (
        "The daemon, as `unix:///path` or `HOST:PORT`. The default is where `kvtier serve` listens."
    ),
    "KVTIER_TOKEN": "The bearer token.",
    "KVTIER_TOKEN_PATH": (
        "A file that holds the token, used if no token is given. Unlike a variable, it can be "
        "renewed while the worker runs."
    ),
    "KVTIER_TLS_CA": (
        "Turns on TLS for `HOST:PORT`, and names the file of authorities to trust. For a public "
        "authority, give the system's bundle."
    ),
    "KVTIER_TLS_CLIENT_CERT": "The client's certificate, for mutual TLS.",
    "KVTIER_TLS_CLIENT_KEY": "That certificate's key.",
    "KVTIER_TRANSPORT": (
        "`auto`, the default, moves KV by the fastest way. `sockets` maps none of the daemon's "
        "memory, which suits a scheduler. `streams` keeps all traffic on gRPC. `nixl` is as "
        "`auto`, but a trusted worker on another host moves KV with NIXL, unencrypted."
    ),
    "KVTIER_COPY_THREADS": (
        "The threads for a large copy, from 1 to 256. The default is one for each core that the "
        "process may use, up to 8."
    ),
}
