# Checks that take too long for `make test`.

.PHONY: soak soak-sabotage fuzz test-asan asan-libraries

MINUTES ?= 60
soak soak-sabotage: mpi-packages $(PACKAGE) $(VENV)/test.group
	rm -rf build/soak
	PATH="$(abspath $(VENV))/bin:$$PATH" PYTHONPATH="$(abspath tests)" python -m soak build/soak --minutes $(MINUTES) --seed $(or $(SEED),1) \
		$(if $(filter soak-sabotage,$@),--sabotage)

FUZZ ?= messages manifests log net shelf table directory forward carrier replay keys text hosts
fuzz: SECONDS ?= 300
fuzz:
	@scripts/debian-packages g++
	scripts/fuzz $(SECONDS) $(FUZZ)

HOST = $(shell rustc --print host-tuple)
# Rust's code shares gcc's runtime with the C programs. RUSTC_BOOTSTRAP lets a stable compiler take the flags.
asan-libraries:
	RUSTC_BOOTSTRAP=1 CARGO_PROFILE_DEV_OPT_LEVEL=0 CFLAGS=-fsanitize=address \
	RUSTFLAGS='-Zsanitizer=address -Zexternal-clangrt -Cforce-frame-pointers=yes -Clink-arg=-lasan' \
		cargo build --locked --target $(HOST) --target-dir build/asan -p millpond-c -p millpond-posix -p millpond-rank

ASAN_TESTS ?= $(addprefix tests/,asan/check_overflows.py test_c.py test_c_files.py test_c_tables.py test_c_transactions.py \
	test_c_mpi.py test_posix_calls.py test_posix_calls_random.py test_mpi_calls.py test_mpi_collectives.py)
test-asan: mpi-packages $(PACKAGE) c $(VENV)/test.group asan-libraries
	PYTHONPATH=tests $(VENV)/bin/pytest -p asan.plugin --sanitized=build/asan/$(HOST)/debug -n $(WORKERS) --timeout=900 \
		$(ASAN_TESTS) $(PYTEST_ARGS)
