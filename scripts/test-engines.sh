#!/bin/sh
# Runs kvtier in real engines on the CPU. Each gets an environment of its own under build/.
# Arguments go to pytest, for vLLM's tests. TEST_VLLM_DIR moves its environment.
set -eu

cd "$(dirname "$0")/.."
export TEST_VLLM_DIR="${TEST_VLLM_DIR:-build/vllm}"
scripts/install-vllm.sh "$TEST_VLLM_DIR"

# One engine's failure should not hide another's.
status=0
.venv/bin/pytest tests/real_engines/vllm "$@" || status=$?
TEST_CHAT_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct .venv/bin/pytest \
    tests/engines/transformers/test_chat_model.py \
    tests/engines/transformers/test_examples.py::test_chat || status=$?
scripts/test-sglang.sh || status=$?
exit "$status"
