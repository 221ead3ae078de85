#!/bin/sh
# Runs kvtier in real engines on the CPU. Each gets an environment of its own under build/.
# Arguments go to pytest, for vLLM's tests. TEST_VLLM_VERSION picks one release of vLLM, and
# TEST_VLLM_DIR then moves its environment.
set -eu

cd "$(dirname "$0")/.."

# One engine's failure should not hide another's.
status=0
scripts/install-routers.sh || status=$?
# The last release that has a CPU wheel, and the two newest.
for version in ${TEST_VLLM_VERSION:-0.32.0 0.35.0 0.36.0}; do
    folder="build/vllm-$version"
    if [ "$version" = 0.32.0 ]; then
        folder="${TEST_VLLM_DIR:-build/vllm}"
    elif [ -n "${TEST_VLLM_VERSION:-}" ]; then
        folder="${TEST_VLLM_DIR:-$folder}"
    fi
    (
        export TEST_VLLM_VERSION="$version" TEST_VLLM_DIR="$folder"
        scripts/install-vllm.sh "$folder" && .venv/bin/pytest tests/real_engines/vllm "$@"
    ) || status=$?
done
scripts/test-transformers.sh || status=$?
# The planner's bytes, against the caches of vLLM 0.32 and transformers.
(
    export TEST_VLLM_VERSION=0.32.0 TEST_VLLM_DIR=build/vllm
    scripts/install-vllm.sh build/vllm && .venv/bin/pytest tests/real_engines/planning
) || status=$?
scripts/test-sglang.sh || status=$?
exit "$status"
