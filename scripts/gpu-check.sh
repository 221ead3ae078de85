#!/usr/bin/env bash
# Runs the GPU tests and benchmarks with no network, past any failure, and writes one report.
#
#   scripts/gpu-check.sh [STAGE...]   check; --help lists the options
#   scripts/gpu-check.sh wheels       on a connected machine: download what `install` needs
#   scripts/gpu-check.sh install      only build the environment that the check runs in
#
#   GPU_PYTHON      a Python that has torch and CuPy for CUDA (default: .venv's, or else python3)
#   WHEELS          the folder of wheels (default: build/wheels)
#   WHEELS_PYTHON   the Python version to download them for (default: 3.12)
#   GPU_MODEL       a checkpoint's folder, for the conversation (default: random weights)
#   OUT or RESULTS  the report's folder (default: results)
set -euo pipefail
cd "$(dirname "$0")/.."

wheels=${WHEELS:-build/wheels}
own=.venv/bin/python
python=${GPU_PYTHON:-$([[ -x $own ]] && echo $own || echo python3)}
export PYTHONUNBUFFERED=1 PIP_DISABLE_PIP_VERSION_CHECK=1

fail() {
    echo "gpu-check: $*" >&2
    exit 1
}

# boto3 is a quarter of the download, and no stage uses S3.
requirements() {
    "$python" - <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    whole = tomllib.load(file)
needs = whole["project"]["dependencies"] + whole["project"]["optional-dependencies"]["transformers"]
needs += [*whole["build-system"]["requires"], "psutil", "pytest", "pytest-timeout"]
print(*(need for need in needs if not need.startswith(("boto3", "torch"))), sep="\n")
PYTHON
}

download() {
    local platforms=(--platform "manylinux2014_$(uname -m)")
    for glibc in 17 24 26 27 28; do platforms+=(--platform "manylinux_2_${glibc}_$(uname -m)"); done
    "$python" -m pip download --quiet --only-binary=:all: --constraint constraints.txt \
        --python-version "${WHEELS_PYTHON:-3.12}" "${platforms[@]}" --dest "$wheels" \
        --requirement <(requirements)
    # NumPy is large, and comes with CuPy.
    rm "$wheels"/numpy-*.whl
    du -sh "$wheels"
}

# An environment on top of GPU_PYTHON's, which it sees and never changes.
install() {
    local env=build/gpu-check
    "$python" -m venv --clear --without-pip $env
    "$python" - "$($env/bin/python -c 'import site; print(site.getsitepackages()[0])')" <<'PYTHON'
import site, sys
from pathlib import Path

ours, folders = Path(sys.argv[1]), site.getsitepackages()
(ours / "base.pth").write_text("".join(f"import site; site.addsitedir({one!r})\n" for one in folders))
# CuPy looks for NVRTC in the environment's own folder, and not along sys.path.
if found := [path for one in folders for path in Path(one).glob("nvidia")]:
    (ours / "nvidia").symlink_to(found[0])
PYTHON
    python=$env/bin/python
    local pip=("$python" -m pip install --quiet --no-index --find-links "$wheels")
    export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
    "${pip[@]}" --requirement <(requirements) &&
        "${pip[@]}" --no-deps --no-build-isolation --editable . ||
        fail "kvtier could not be installed. If a package is missing, run" \
            "'scripts/gpu-check.sh wheels' on a connected machine, and bring $wheels along"
}

case ${1:-} in
    install) install ;;
    wheels) download ;;
    *) PYTHONPATH=$PWD/scripts${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m gpu_check "$@" ;;
esac
