"""The one socket layer: TCP or Unix, plain or TLS, for every byte that does not go by gRPC.

    base      `Socket` and `IoVector`: move bytes without blocking, which all the rest builds on
    blocking  `BlockingSocket`: connects, sends and receives on the caller's thread, by a deadline
    pool      `SocketPool`: reuses blocking sockets, and cancels the work on them
    aio       `AsyncSocket`: an accepted socket on the daemon's loop
    ring      moves a Unix socket's bytes into memory that its two ends share
    listen    binds addresses; `Acceptor` serves each socket in a task

TLS runs in native code, on the system's OpenSSL. `wire/security/tls.py` makes its contexts.

Sends and receives are exact: they move every byte or raise `OSError`, also at an end of file.
After an error, a cancellation or an interrupt, a socket may be in mid-frame and must be closed.
One thread or task uses a socket at a time, but any may call `shut_down`.
"""
