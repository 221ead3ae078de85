"""`kvtier gateway`: the HTTP front of a service, between callers and engines.

For each request it finds the tenant and the session, counts the tokens, gets a ticket from a
node's daemon, and passes the request on to one of that node's engines as the ticket advises. It
keeps nothing that a restart must not lose, so any number of gateways can serve one fleet.

It imports the client alone. `processes` starts an asyncio loop on each of several cores, `server`
builds what each runs, and `turn` follows one request.
"""
