# `make bench`, and `make bench-SUITE` for each of its suites. docs/benchmarks-method.md explains their variables.

BENCH := build/bench
PEERS ?= $(CURDIR)/$(BENCH)/peers
DISK ?= $(BENCH)
ROUNDS ?= 5
BIND ?= core
SIZE ?= 256
SERVERS ?= 1 2 4 8 16 32
BENCH_SUITES := node cluster transactions staging tables files replay torch scale
SUITES ?= $(BENCH_SUITES)

BENCH_CC = mkdir -p $(BENCH) && $(CC) -std=gnu11 -D_GNU_SOURCE -O3 -g -Wall -Wextra -Werror -pthread -o $@ $<
BENCH_PEER_FLAGS = -isystem "$(PEERS)/include" -L"$(PEERS)/lib" -Wl,-rpath,"$(PEERS)/lib" \
	-Wl,--allow-shlib-undefined
BENCH_PYTHON = $(VENV)/bin/python

.PHONY: bench bench-build bench-page bench-docs bench-clients bench-library bench-peers \
	$(BENCH_SUITES:%=bench-%) $(BENCH_SUITES:%=bench-build-%)

# A suite that fails, or that cannot be built, leaves no figures of an earlier run and stops no other.
bench:
	$(if $(and $(ONLY),$(word 2,$(SUITES))),$(error ONLY names sections of one suite, as in `make bench-node ONLY=put`))
	@$(if $(ONLY),,rm -f $(SUITES:%=$(BENCH)/results/%.jsonl))
	@$(MAKE) --no-print-directory --keep-going $(SUITES:%=bench-%) bench-page

bench-build: $(SUITES:%=bench-build-%) $(VENV)/bench.group

bench-torch: BENCH_PYTHON = $(PYTORCH)/bin/python
$(BENCH_SUITES:%=bench-%): bench-%: bench-build-% | $(VENV)
	@$(BENCH_PYTHON) bench/run.py $* --only "$(ONLY)" --rounds "$(ROUNDS)" --results $(BENCH)/results --programs $(BENCH) \
		--peers "$(PEERS)" --disk "$(DISK)" --size "$(SIZE)" --bind "$(BIND)" --servers $(SERVERS)

bench-page bench-docs: $(VENV)/bench.group
	@$(BENCH_PYTHON) bench/page.py $(BENCH)/results $(if $(filter bench-docs,$@),--docs)

bench-build-node: $(addprefix $(BENCH)/,speed footprint files $(if $(findstring peers,$(or $(ONLY),peers)),hdf5 adios2)) $(PACKAGE)

bench-build-cluster: $(BENCH)/cluster_rank
	@scripts/debian-packages iperf3 fio

bench-build-transactions: bench-clients

bench-build-staging: bench-clients $(BENCH)/delay $(if $(findstring follow,$(or $(ONLY),follow)),$(BENCH)/sst)
	@scripts/debian-packages iperf3 iproute2

bench-build-tables: bench-clients
	@scripts/debian-packages redis-server rocksdb-tools librocksdb-dev libfabric1 $(if $(shell command -v mvn),,maven)

bench-build-files: $(BENCH)/posix bench-library

bench-build-replay: bench-library
	@scripts/debian-packages openmpi-bin libopenmpi-dev netpipe-openmpi lammps hpcc libfabric1
	@mpicc.openmpi -O2 -Wall -Wextra -Werror -o $(BENCH)/wildcard bench/programs/wildcard.c

bench-build-torch: pytorch

bench-build-scale: $(BENCH)/scale

# With the C library, so that cargo chooses the same features and builds no dependency again.
bench-clients: bench-library
	@$(CARGO) build --quiet --release --locked -p millpond-bench-clients -p millpond-c -p millpond-cli
	@cp target/release/clients target/release/ycsb $(BENCH)

bench-library:
	@$(MAKE) --no-print-directory install PREFIX=$(BENCH)/prefix DESTDIR= MPICC=

bench-peers:
	@sh bench/peers.sh "$(PEERS)"

$(addprefix $(BENCH)/,speed footprint cluster_rank scale): $(BENCH)/%: bench/programs/%.c bench-library
	@$(BENCH_CC) -I$(BENCH)/prefix/include -L$(BENCH)/prefix/lib -Wl,-rpath,'$$ORIGIN/prefix/lib' -lmillpond

$(BENCH)/files $(BENCH)/delay $(BENCH)/posix: $(BENCH)/%: bench/programs/%.c bench/programs/ranks.h
	@$(BENCH_CC)

$(BENCH)/hdf5: bench/programs/hdf5.c bench-peers
	@$(BENCH_CC) $(BENCH_PEER_FLAGS) -lhdf5

$(BENCH)/adios2: bench/programs/adios2.c bench-peers
	@$(BENCH_CC) -DADIOS2_USE_MPI $(BENCH_PEER_FLAGS) -ladios2_c_mpi -ladios2_c -lmpi

$(BENCH)/sst: bench/programs/sst.c bench-peers
	@$(BENCH_CC) $(BENCH_PEER_FLAGS) -ladios2_c

include bench/pytorch.mk
