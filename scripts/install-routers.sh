#!/bin/sh
# install-routers.sh [DIR]
#
# Builds an environment with vllm-router and Dynamo's indexer in DIR, which is build/routers by
# default. The tests of KV events run them.
set -eu

folder="${1:-$(cd "$(dirname "$0")/.." && pwd)/build/routers}"
[ -x "$folder/bin/pip" ] || "${PYTHON:-python3}" -m venv "$folder"
install() {
    "$folder/bin/pip" install --quiet --no-compile --no-warn-conflicts "$@"
}

install vllm-router==0.1.17 ai-dynamo-runtime==1.6.1
# The indexer needs none of the rest of Dynamo, which brings transformers and Kubernetes.
install --no-deps ai-dynamo==1.6.1
