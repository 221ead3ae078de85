"""A paged engine with no model, which calls kvtier's real connector as vLLM 0.32 does."""
