# `make demo` and `make test` do their own set-up. They need Rust, Python and a C compiler.

PYTHON ?= python3
VENV := .venv
# The tests' builds check for overflow, and take half the time.
export CARGO_PROFILE ?= $(if $(filter test test-python,$(MAKECMDGOALS)),dev,release)
# The `millpond` package and command, installed in $(VENV) from the present sources.
PACKAGE := $(VENV)/package-$(CARGO_PROFILE)

.DEFAULT_GOAL := help
.DELETE_ON_ERROR:
.NOTPARALLEL:
.PHONY: help demo test lint test-rust test-python test-fabric test-mpis soak-replay test-verbs test-arm simulator sim sim-scale mpi-packages clean

help:
	@echo 'make demo       kill a heat solver and resume it on fewer processes'
	@echo 'make test       linters and all tests'
	@echo 'make test-fabric  the tests of lost servers over libfabric 1.17 and 2'
	@echo 'make test-mpis  the tests of --log-messages on Open MPI 5 and MPICH 5'
	@echo 'make soak-replay  50 seeds of killed ranks on each of four MPIs'
	@echo 'make test-verbs the tests of libfabric over soft-RoCE, in a QEMU guest'
	@echo 'make test-arm   the tests of the copy for 64-bit Arm, under QEMU'
	@echo 'make install    the C library and the command, under PREFIX'
	@echo 'make wheel      the Python package, in dist/'
	@echo 'make dist       a source archive that builds offline, in dist/'
	@echo 'make test-packages  build those as a user who is not root'
	@echo 'make soak       an hour of all workloads on five servers, under faults'
	@echo 'make fuzz       five minutes of libFuzzer for each family of decoders'
	@echo 'make test-asan  the C, POSIX and MPI test programs under AddressSanitizer'
	@echo 'make sim        10,000 seeds of the simulator'
	@echo 'make sim-scale  simulate a commit of a million ranks'
	@echo 'make bench      all benchmarks, and their page in build/bench/benchmarks.md'
	@echo 'make bench-SUITE  one of node, cluster, transactions, staging, tables, files, replay, torch, scale'
	@echo 'make bench-docs put the figures measured here in docs/benchmarks.md'
	@echo 'make clean      remove what the other targets built'

demo: $(PACKAGE) $(VENV)/demo.group
	$(VENV)/bin/python examples/heat/demo.py build/demo

# The two halves run side by side, since each often leaves a core idle.
test: mpi-packages $(VENV)/lint.group $(VENV)/test.group
	@printf '%s\n' 'lint test-rust' test-python | xargs -P 2 -L 1 $(MAKE) --no-print-directory

lint: mpi-packages $(VENV)/lint.group
	for mpi in openmpi mpich; do mpicc.$$mpi -std=gnu11 -O2 -fPIC -shared -Wall -Wextra -Werror -o /dev/null preload/mpi/*.c || exit; done
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

test-rust:
	@scripts/debian-packages libfabric1
	cargo test --locked --workspace --exclude millpond-python

# For some tests only: make test-python PYTEST_ARGS='-k follow'
# Tests mostly wait for other processes, so more run at once than a small machine has cores.
WORKERS ?= 3
test-python: mpi-packages $(PACKAGE) c $(VENV)/test.group
	$(VENV)/bin/pytest -n $(WORKERS) --dist worksteal $(PYTEST_ARGS)

FABRIC_2 ?= build/libfabric-2
FABRIC_TESTS = $(VENV)/bin/pytest -n $(WORKERS) --transport=fabric tests/test_fabric.py \
	tests/test_cluster_loss.py tests/test_cluster.py tests/test_staging.py \
	tests/test_table_histories.py tests/test_table_network.py
test-fabric: mpi-packages $(PACKAGE) $(VENV)/test.group | $(FABRIC_2)
	$(FABRIC_TESTS)
	LD_LIBRARY_PATH=$(abspath $(FABRIC_2))/lib $(FABRIC_TESTS)

$(FABRIC_2):
	micromamba create --yes --quiet --prefix $(abspath $@) --override-channels --channel conda-forge 'libfabric=2'

NEWER_MPIS := build/openmpi-5 build/mpich-5
test-mpis: mpi-packages $(PACKAGE) c $(VENV)/test.group | $(NEWER_MPIS)
	$(VENV)/bin/pytest -n $(WORKERS) $(addprefix --mpi=,$(NEWER_MPIS)) tests/test_mpi_*.py tests/test_replay*.py

RUNS ?= 50
SOAK = $(VENV)/bin/pytest -n $(WORKERS) --runs=$(RUNS) tests/test_replay_kills.py tests/test_replay_checkpoints.py
soak-replay: mpi-packages $(PACKAGE) c $(VENV)/test.group | $(NEWER_MPIS)
	$(SOAK)
	$(SOAK) $(addprefix --mpi=,$(NEWER_MPIS)) -k 'openmpi-5 or mpich-5'

$(NEWER_MPIS):
	micromamba create --yes --quiet --prefix $(abspath $@) --override-channels --channel conda-forge '$(subst -,=,$(@F))'

# Emulation makes these slow.
VERBS_TESTS ?= tests/test_fabric.py -k 'read_from or be_lost'
test-verbs: $(PACKAGE) $(VENV)/test.group
	scripts/verbs-guest $(VENV)/bin/pytest -p no:cacheprovider --color=no --timeout=0 --transport=fabric --verbs=roce0 $(VERBS_TESTS)

ARM := aarch64-unknown-linux-gnu
test-arm:
	@scripts/debian-packages qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
	rustup target add $(ARM)
	cargo test --locked -p millpond-log --lib --target $(ARM) --config 'target.$(ARM).linker="aarch64-linux-gnu-gcc"' \
		--config 'target.$(ARM).runner="qemu-aarch64 -L /usr/aarch64-linux-gnu"' copy

# With the C library, so that cargo chooses the same features and builds no dependency again.
simulator:
	@cargo build --release --locked --quiet -p millpond-sim -p millpond-c -p millpond-cli --bin millpond-sim

SEEDS ?= 10000
sim: simulator
	target/release/millpond-sim $(if $(SEED),--seed $(SEED),--seeds $(SEEDS) --from $(or $(FROM),0))

RANKS ?= 1000000
sim-scale: simulator
	target/release/millpond-sim --ranks $(RANKS) --servers $$(( ($(RANKS) * 8192 + 999999) / 1000000 ))

mpi-packages:
	@scripts/debian-packages openmpi-bin libopenmpi-dev liblammps-dev pkg-config iproute2 gfortran libfabric1 valgrind \
		lammps libhdf5-openmpi-dev netcdf-bin python3-torch fio mpich libmpich-dev hpcc slurm-wlm munge openssh-server

clean:
	rm -rf target build dist $(VENV)

# A Python environment with a pip that knows dependency groups. Depend on it after a `|`.
$(VENV): $(VENV)/created
$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet 'pip>=25.1'
	touch $@

# One of pyproject.toml's dependency groups.
$(VENV)/%.group: pyproject.toml $(VENV)/created
	$(VENV)/bin/pip install --quiet --group $*
	touch $@

$(PACKAGE): pyproject.toml Cargo.toml Cargo.lock $(VENV)/created \
		$(shell find crates bindings/python preload -name '*.[ch]' -o -name '*.rs' -o -name '*.py' -o -name '*.pyi' -o -name '*.toml')
	@echo 'Building Millpond, which takes a few minutes the first time'
	@rm -rf $(VENV)/package-* $(VENV)/wheel
	MATURIN_PEP517_ARGS='--profile $(CARGO_PROFILE)' $(VENV)/bin/pip wheel --quiet --no-deps --wheel-dir $(VENV)/wheel .
	@$(VENV)/bin/pip uninstall -qq --yes millpond
	$(VENV)/bin/pip install --quiet $(VENV)/wheel/*.whl
	touch $@

-include bindings/c/c.mk bench/bench.mk tests/long.mk
