"""The connector in each of vLLM's workers. It names the weights and copies KV."""
