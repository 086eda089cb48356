# Checks that take too long for `make test`.

.PHONY: soak fuzz

MINUTES ?= 60
soak: mpi-packages $(PACKAGE) $(VENV)/test.group
	rm -rf build/soak
	PATH="$(abspath $(VENV))/bin:$$PATH" PYTHONPATH="$(abspath tests)" python -m soak build/soak --minutes $(MINUTES) --seed $(or $(SEED),1)

HOST = $(shell rustc --print host-tuple)
FUZZ ?= messages log manifests keys text hosts
COVERAGE := -Cpasses=sancov-module $(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)
# Naming the target keeps the flags from build scripts.
fuzz: SECONDS ?= 300
fuzz:
	RUSTFLAGS='$(COVERAGE)' cargo build --release --locked --manifest-path fuzz/Cargo.toml --target $(HOST) --target-dir build/fuzz
	for family in $(FUZZ); do mkdir -p build/fuzz/$$family; \
		FUZZ=$$family build/fuzz/$(HOST)/release/millpond-fuzz build/fuzz/$$family -artifact_prefix=build/fuzz/$$family- \
			-max_total_time=$(SECONDS) -timeout=10 -rss_limit_mb=1024 -verbosity=0 -print_funcs=0 -print_final_stats=1 || exit; \
	done
