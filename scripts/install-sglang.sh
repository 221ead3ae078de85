#!/bin/sh
# Builds an environment in which SGLang runs on the CPU with this checkout, for the tests and for
# `kvtier-bench sglang`. It needs `make install`. SGLang builds its page hash at its first start,
# from a C++ compiler and OpenSSL's headers. TEST_SGLANG_DIR moves the environment, which takes 1.5 GB.
set -eu

cd "$(dirname "$0")/.."
tests=tests/real_engines/sglang
env="${TEST_SGLANG_DIR:-build/sglang}"
if [ ! -x .venv/bin/kvtier ]; then
    echo "$0: run \`make install\` first" >&2
    exit 2
fi
packages() {
    "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

if ! cmp -s "$tests/requirements.txt" "$env/installed.txt"; then
    .venv/bin/python -m venv "$env"
    "$env/bin/pip" install --quiet --no-compile --no-deps --requirement "$tests/requirements.txt"
    # This file describes torchvision's compiled operators, which don't load beside a CPU torch.
    # SGLang imports torchvision, and calls none of them for a text model.
    : >"$(packages "$env")/torchvision/_meta_registrations.py"
    cp "$tests/requirements.txt" "$env/installed.txt"
fi
# kvtier, torch and pytest are the checkout's own.
echo "import site; site.addsitedir('$(packages .venv)')" >"$(packages "$env")/project.pth"
ln -sf "$PWD/.venv/bin/kvtier" "$PWD/.venv/bin/kvtier-admin" "$env/bin/"
