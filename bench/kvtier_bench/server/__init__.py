"""What one daemon spends on a busy server's calls, with engines and ranks as processes."""

from kvtier_bench.server.command import app

__all__ = ["app"]
