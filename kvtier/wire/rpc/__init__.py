"""The caller's end of gRPC. Callers use `channel.Channel`; the rest is how its calls end."""
