# The source archive and the wheel, which go to dist/, and the tests that build from them.

.PHONY: dist wheel test-packages packaging-tools

dist:
	@CARGO='$(subst ','\'',$(CARGO))' sh packaging/dist.sh dist

wheel: $(VENV)/created
	MATURIN_PEP517_ARGS='--profile $(CARGO_PROFILE)' $(VENV)/bin/pip wheel --quiet --no-deps --wheel-dir dist .

# Apart from `make test`, since they compile everything again.
test-packages: mpi-packages $(PACKAGE) $(VENV)/test.group
	$(VENV)/bin/pytest --timeout=0 tests/packages/from_source.py $(PYTEST_ARGS)

# Every target that tests has `mpi-packages` ahead of `c`, which needs CMake.
mpi-packages: packaging-tools
packaging-tools:
	@scripts/debian-packages cmake ninja-build git python3-pip python3-venv python3-numpy

test-python: $(VENV)/lint.group
