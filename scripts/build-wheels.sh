#!/usr/bin/env bash
# Builds manylinux wheels into dist/, for each of WHEEL_MACHINES and WHEEL_PYTHONS. It runs on
# x86-64, and needs micromamba but neither root nor a container. The compilers are conda-forge's,
# with the headers of glibc 2.28, and auditwheel tags each wheel with the oldest that it needs.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$(realpath -m "${WHEEL_BUILD_DIR:-build/manylinux}")
# With these, pip would take another environment's packages for installed, or tune for this machine.
unset PYTHONPATH CFLAGS CXXFLAGS

# conda FOLDER ARGUMENTS...
conda() {
    local folder=$1
    shift
    [ -e "$folder/installed" ] && return
    rm -rf "$folder" # What a run that was cut short has left.
    micromamba create --quiet --yes --no-pyc --prefix "$folder" --override-channels -c conda-forge "$@"
    touch "$folder/installed"
}

conda "$build/compilers" gxx_linux-{64,aarch64}=15 sysroot_linux-{64,aarch64}=2.28
for python in ${WHEEL_PYTHONS:-3.11 3.12 3.13 3.14}; do
    host=$build/x86_64-$python
    conda "$host" "python=$python" pip
    PATH=$host/bin:$PATH
    pip install --quiet auditwheel patchelf wheel
    for machine in ${WHEEL_MACHINES:-x86_64 aarch64}; do
        target=$build/$machine-$python
        conda "$target" --platform "linux-${machine/x86_64/64}" "python=$python"
        rm -rf "$build/unchecked"
        # An engine's image may have an older C++ library than these compilers.
        CXX=$build/compilers/bin/$machine-conda-linux-gnu-g++ \
            LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL" \
            _PYTHON_HOST_PLATFORM=linux-$machine \
            SETUPTOOLS_EXT_SUFFIX=.cpython-${python/./}-$machine-linux-gnu.so \
            pip wheel --quiet --no-deps --wheel-dir "$build/unchecked" \
            --config-settings "cmake.define.Python_INCLUDE_DIR=$target/include/python$python" .
        (
            cd "$build/unchecked"
            # These compilers have each library search their own folder.
            wheel unpack ./*.whl && patchelf --remove-rpath ./*/kvtier/*.so && wheel pack ./*/
        )
        auditwheel repair --plat auto --wheel-dir dist "$build"/unchecked/*.whl
    done
done
