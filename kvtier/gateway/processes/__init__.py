"""How one gateway uses several cores.

The *fronts* take the callers' connections, which the kernel deals among them. The *main* process
starts them, follows the file's keys, and does what must be done once: it reports `slots`, writes
the request log, keeps the metrics and runs responses in the background. It also serves each request
whose JSON is so large that it would hold a front's streams up, since no thread could: `json` keeps
the GIL. A front relays such requests to it as bytes.

Plans and queues are the daemons'. What else all processes must agree on lies in `shared` memory.
"""
