"""The id under which a vLLM client's session is stored, for routers. It needs no vLLM."""

from kvtier.core.salts import salt_prefix, stored_session_id

__all__ = ["salt_prefix", "stored_session_id"]
