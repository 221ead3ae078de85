PYTHON ?= python3
BIN := .venv/bin
FUZZ_SECONDS ?= 60
SEEDS ?= 1-20
ROUNDS ?= 1
SLOW := tests/compat tests/s3 tests/model tests/fuzz
SOAK ?= 10m

.PHONY: install demo demo-service test test-slow test-bench test-model test-services test-network test-engines test-numa wheels test-install fuzz sanitize gpu-check lint stubs reference constraints record-release

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(wildcard native/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

# A whole chat service on this machine's CPUs. Its plot is build/demo/service.png.
demo-service: install
	scripts/install-services.sh weed valkey-server prometheus
	scripts/install-vllm.sh build/vllm
	mkdir -p build/demo
	$(BIN)/kvtier-bench service --folder build/demo --out build/demo

# The tests start hundreds of daemons, and mostly wait for them.
test: install
	$(BIN)/python -m compileall -q kvtier bench tests
	$(BIN)/pytest --numprocesses 4 --dist worksteal --ignore tests/bench $(SLOW:%=--ignore %)

test-slow: install
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(SLOW)

test-bench: install
	$(BIN)/pytest tests/bench --numprocesses 3 --dist worksteal

test-model: install
	MODEL_SEEDS=$(SEEDS) MODEL_ROUNDS=$(ROUNDS) $(BIN)/pytest tests/model --numprocesses 2

test-services: install
	scripts/install-services.sh
	$(BIN)/pytest tests/services --numprocesses 2 --dist loadfile

# The fleet's tests and its soak, across network namespaces with delay, loss and wrong clocks.
test-network: install
	scripts/install-services.sh
	mkdir -p build
	$(BIN)/python -m kvtier_bench.network $(BIN)/pytest tests/services/fleet
	$(BIN)/kvtier-bench fleet-soak --duration $(SOAK) --folder build

# Real engines, each in an environment of its own under build/.
test-engines: install
	scripts/test-engines.sh

# A real kernel with several NUMA nodes, under QEMU.
test-numa: install
	scripts/test-numa.sh

# Manylinux wheels for x86-64 and aarch64, in dist/.
wheels:
	scripts/build-wheels.sh

# From a wheel and from a git URL, and the aarch64 wheel under QEMU.
test-install:
	scripts/test-install.sh

fuzz: install
	scripts/fuzz.sh $(FUZZ_SECONDS) $(FUZZ_TARGETS)

sanitize: install
	scripts/sanitize.sh

# It installs for itself, since a GPU machine may have no network.
gpu-check:
	scripts/gpu-check.sh

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/stubs.py --check
	$(BIN)/python -m scripts.reference --check

stubs: install
	$(BIN)/python scripts/stubs.py

# The pages of the manual that are made from the code.
reference: install
	$(BIN)/python -m scripts.reference

# What later versions are held to. See docs/internals/compatibility.md.
record-release: install
	$(BIN)/python -m tests.compat.record

# Pins what .venv holds now. A suffix such as +cpu would tie a pin to one package index, and the
# CUDA libraries are left to torch, whose builds each need their own.
constraints:
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip \
		| sed -E 's/\+.*//; /^(cuda-|nvidia-|triton)/d' > constraints.txt
