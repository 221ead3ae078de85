# Sourced by sanitize.sh and fuzz.sh: builds the native modules with a compiler's checks in them.

PYTHON=.venv/bin/python
TOOLS=$PWD/build/instrumented/tools
export PYTHONPATH=$PWD/tests/fuzz/instrumented:$TOOLS PATH=$PATH:$TOOLS/bin

# need PACKAGE...: installs them beside the builds, and not into .venv.
need() {
    for package in "$@"; do
        [[ -d $TOOLS/$package ]] || $PYTHON -m pip install --quiet --target "$TOOLS" "$package"
    done
}

# build NAME COMPILER FLAGS: from now on, every Python that starts loads these modules.
build() {
    local folder=$PWD/build/instrumented/$1
    need nanobind
    command -v cmake >/dev/null || need cmake
    cmake -S native -B "$folder" -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_COMPILER="$2" \
        -DCMAKE_CXX_FLAGS="-O0 -fno-omit-frame-pointer $3" -DCMAKE_CXX_FLAGS_DEBUG=-g1 \
        -DPython_EXECUTABLE="$PWD/$PYTHON" -Dnanobind_DIR="$TOOLS/nanobind/cmake" >/dev/null
    cmake --build "$folder" --parallel "$(nproc)" >/dev/null
    export INSTRUMENTED_MODULES=$folder
}

# under RUNTIME ARGUMENT...: Python itself is not instrumented, so the runtime has to be loaded first,
# and with it the C++ library whose exceptions it follows.
under() {
    # Older runtimes can't cope with a random address space, but a container may insist on one.
    local fixed="setarch --addr-no-randomize"
    $fixed true 2>/dev/null || fixed=
    $fixed env LD_PRELOAD="$1 libstdc++.so.6" PYTHONMALLOC=malloc $PYTHON "${@:2}"
}

ADDRESS_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
# Python leaves much allocated at its exit.
export ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1
