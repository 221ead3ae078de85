#!/bin/sh
# Runs SessionModel's tests under the oldest transformers that kvtier supports, which is the one
# that vLLM pins, and then the slow ones under the checkout's own. It needs `make install`.
# Arguments go to pytest. TEST_TRANSFORMERS_DIR moves the older release.
set -eu

cd "$(dirname "$0")/.."
oldest=$(sed -n 's/.*"transformers>=\([0-9.]*\)".*/\1/p' pyproject.toml)
folder="${TEST_TRANSFORMERS_DIR:-build/transformers}/$oldest"
if [ ! -e "$folder/installed" ]; then
    .venv/bin/python -m pip install --quiet --no-compile --no-deps --upgrade --target "$folder" \
        "transformers==$oldest"
    touch "$folder/installed"
fi

status=0
PYTHONPATH="$(cd "$folder" && pwd)" .venv/bin/pytest \
    tests/engines/transformers tests/real_engines/transformers "$@" || status=$?
TEST_CHAT_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct .venv/bin/pytest \
    tests/engines/transformers/test_chat_model.py \
    tests/engines/transformers/test_examples.py::test_chat \
    tests/real_engines/transformers "$@" || status=$?
exit "$status"
