"""The connector in vLLM's scheduler process. It decides, and copies nothing."""
