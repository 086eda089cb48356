# `make demo` and `make test` do their own set-up. They need Rust, Python and a C compiler.

PYTHON ?= python3
VENV := .venv

.DEFAULT_GOAL := help
.DELETE_ON_ERROR:
.NOTPARALLEL:
.PHONY: help test lint test-rust mpi-packages clean

help:
	@echo 'make test       linters and all tests'
	@echo 'make clean      remove what the other targets built'

test: mpi-packages lint test-rust

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

test-rust:
	cargo test --locked --workspace

mpi-packages:
	@scripts/debian-packages openmpi-bin libopenmpi-dev liblammps-dev pkg-config

clean:
	rm -rf target build $(VENV)

# A Python environment with a pip that knows dependency groups. Depend on it after a `|`.
$(VENV): $(VENV)/created
$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet 'pip>=25.1'
	touch $@

# $(PACKAGE) is the `millpond` package and command, installed in $(VENV) from the present sources.
PACKAGE := $(VENV)/package
$(PACKAGE): pyproject.toml Cargo.toml Cargo.lock $(VENV)/created \
		$(shell find crates $(wildcard bindings/python) -name '*.rs' -o -name '*.py' -o -name '*.pyi' -o -name '*.toml')
	$(VENV)/bin/pip install --quiet .
	touch $@

-include bindings/c/c.mk bench/bench.mk
