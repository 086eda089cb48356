# The source archive and the wheel, which go to dist/, and the tests that build from them.

.PHONY: dist wheel test-packages packaging-tools

dist:
	@CARGO='$(subst ','\'',$(CARGO))' sh packaging/dist.sh dist

wheel: $(VENV)/created
	MATURIN_PEP517_ARGS='--profile $(CARGO_PROFILE)' $(VENV)/bin/pip wheel --quiet --no-deps --wheel-dir dist .

# Apart from `make test`, since they compile everything again.
test-packages: packaging-tools mpi-packages $(PACKAGE) $(VENV)/test.group
	$(VENV)/bin/pytest --timeout=0 tests/packages/from_source.py $(PYTEST_ARGS)

# A rule's own prerequisites come before those added here, but those of `mpi-packages` come before it.
mpi-packages: packaging-tools
packaging-tools:
	@scripts/debian-packages cmake ninja-build git python3-venv python3-numpy

test-python: $(VENV)/lint.group
