#!/usr/bin/env bash
# Installs kvtier as users do, outside the checkout: from a wheel with no compiler at hand, and from
# a git URL, which gives the last commit. Each then serves a save and a restore. Last, the aarch64
# wheel runs the copy engine's tests under QEMU. Arguments pick among wheel, git and aarch64.
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "$0")/.."
root=$PWD
build=$(realpath -m "${WHEEL_BUILD_DIR:-build/manylinux}")
python=${WHEEL_PYTHON:-3.12}
ways=${*:-wheel git aarch64}
for way in $ways; do
    case $way in
    wheel | git) ;;
    aarch64) command -v qemu-aarch64 >/dev/null || { echo "apt-get install qemu-user" >&2 && exit 1; } ;;
    *) echo "$way is not wheel, git or aarch64" >&2 && exit 2 ;;
    esac
done
# The daemon must come from the install alone, and never reach the bucket of this shell's settings.
unset PYTHONPATH "${!KVTIER_@}"
away=$(mktemp -d)
trap 'rm -rf "$away"' EXIT

# wheel_for MACHINE
wheel_for() {
    WHEEL_PYTHONS=$python WHEEL_MACHINES=$1 scripts/build-wheels.sh >&2
    ls -t "$root"/dist/kvtier-*-cp"${python/./}"-*manylinux*_"$1".whl | head -n 1
}

# try_out ENVIRONMENT
try_out() {
    (cd "$away" && "$1/bin/python" -I "$root/tests/install/try_out.py")
}

from_wheel() {
    wheel=$(wheel_for x86_64)
    "$build/x86_64-$python/bin/python" -m venv "$away/wheel"
    PATH=$away/wheel/bin pip install --quiet --no-compile --only-binary :all: "$wheel"
    try_out "$away/wheel"
}

from_git() {
    python3 -m venv "$away/git"
    "$away/git/bin/pip" install --quiet --no-compile "git+file://$root@$(git rev-parse HEAD)"
    try_out "$away/git"
}

from_aarch64() {
    wheel=$(wheel_for aarch64)
    # This release of torch for aarch64 has no CUDA libraries.
    "$build/x86_64-$python/bin/pip" install --quiet --target "$away/packages" \
        --only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 \
        "$wheel" hypothesis ml_dtypes pytest pytest-timeout torch==2.9.1
    cp -r tests pyproject.toml "$away"
    # QEMU 7.2 itself crashes in a child that is forked among running threads.
    (cd "$away" && PYTHONPATH=packages qemu-aarch64 \
        -L "$build/compilers/aarch64-conda-linux-gnu/sysroot" \
        -E LD_LIBRARY_PATH="$build/compilers/aarch64-conda-linux-gnu/lib64" \
        "$build/aarch64-$python/bin/python" -m pytest -q --timeout 900 -k 'not forked_among' \
        tests/memory/test_{copy,paged,views,pages,tokens}.py tests/core/test_chunk_keys.py)
}

for way in $ways; do
    "from_$way"
done
