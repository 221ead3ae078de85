"""What a core of the gateway serves, beside a proxy that only copies bytes.

The daemon and its tickets are real. The engine is a stand-in, which sends a chunk only once its
caller has the one before. So no two are relayed together, as at the pace of a real engine.
"""
