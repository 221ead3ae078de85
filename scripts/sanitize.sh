#!/usr/bin/env bash
# Runs what reaches the native code under ASan and UBSan (address), and under TSan (thread).
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/instrument.sh

ASAN=$(g++ -print-file-name=libasan.so)
TSAN=$(g++ -print-file-name=libtsan.so)

# reports RUNTIME FAULT WORDS
reports() {
    local output
    if output=$(under "$1" tests/fuzz/planted.py "$2" 2>&1) || [[ $output != *"$3"* ]]; then
        echo "$output"$'\n'"The planted fault '$2' was not reported." >&2
        exit 1
    fi
    echo "The planted fault '$2' was reported: $3"
}

# A report ends the process, so pytest must not hold back its output.
PYTEST=(-m pytest --quiet --capture=sys -p no:cacheprovider)

address() {
    build address g++ "$ADDRESS_FLAGS"
    reports "$ASAN" overrun "AddressSanitizer: heap-buffer-overflow"
    reports "$ASAN" misaligned "runtime error: load of misaligned address"
    under "$ASAN" "${PYTEST[@]}" tests/fuzz/test_{targets,threads}.py \
        -k "not (files- or http_request or grpc_requests)"
    under "$ASAN" "${PYTEST[@]}" tests/wire/test_{,tls_}sockets.py -k "not declarations"
}

thread() {
    build thread g++ -fsanitize=thread
    reports "$TSAN" race "ThreadSanitizer: data race"
    under "$TSAN" "${PYTEST[@]}" tests/fuzz/test_threads.py
}

for kind in ${@:-address thread}; do
    "$kind"
done
