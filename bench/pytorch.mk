# PyTorch 2 for the tests and `make bench-torch`. Debian's is too old, and PyPI's brings gigabytes of CUDA.

PYTORCH := build/pytorch

.PHONY: pytorch

test-python: pytorch

# Its Python loads the package from $(VENV), whatever their versions, since the extension is abi3.
pytorch: $(PACKAGE) $(PYTORCH)/installed
	@ln -sfn "$(CURDIR)/$(VENV)"/lib/python*/site-packages/millpond $(PYTORCH)/lib/python3.11/site-packages/millpond

$(PYTORCH)/installed: bench/pytorch.mk
	@command -v micromamba >/dev/null || { echo 'PyTorch comes from conda-forge: put micromamba on PATH first' >&2; exit 1; }
	rm -rf $(PYTORCH)
	micromamba create --yes --quiet --no-pyc --prefix "$(abspath $(PYTORCH))" --override-channels --channel conda-forge \
		python=3.11 pytorch-cpu=2.10 nomkl numpy pytest
	touch $@
