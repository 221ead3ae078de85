#!/bin/sh
# Runs the HiCache backend in SGLang on the CPU: under its storage classes, and in its server.
# Arguments go to pytest. install-sglang.sh builds the environment, and says what that needs.
set -eu

cd "$(dirname "$0")/.."
scripts/install-sglang.sh
env="$(cd "${TEST_SGLANG_DIR:-build/sglang}" && pwd)"
export PATH="$env/bin:$PATH" TORCH_EXTENSIONS_DIR="$env/extensions" SGLANG_CACHE_DIR="$env/cache"
exec "$env/bin/python" -m pytest --timeout 900 -o testpaths=tests/real_engines/sglang "$@"
