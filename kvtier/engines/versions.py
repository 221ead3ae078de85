"""The releases of each engine on which `make test-engines` runs its connector."""

TESTED = {"vllm": ("0.32", "0.35", "0.36"), "sglang": ("1.0",), "transformers": ("5.19", "5.27")}
