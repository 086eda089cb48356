# `make bench`, `bench-cluster`, `bench-transactions`, `bench-staging`, `bench-tables`, `bench-files`, `bench-replay` and `bench-torch`.
# docs/benchmarks.md explains their variables.

BENCH := build/bench
PEERS ?= $(CURDIR)/$(BENCH)/peers
DISK ?= $(BENCH)
ROUNDS ?= 5
BIND ?= core
SIZE ?= 256
SERVERS ?= 1 2 4 8 16 32

BENCH_CC = mkdir -p $(BENCH) && $(CC) -std=gnu11 -D_GNU_SOURCE -O3 -g -Wall -Wextra -Werror -pthread -o $@ $<
BENCH_PEER_FLAGS = -isystem "$(PEERS)/include" -L"$(PEERS)/lib" -Wl,-rpath,"$(PEERS)/lib" \
	-Wl,--allow-shlib-undefined
BENCH_PROGRAMS := speed footprint files $(if $(findstring peers,$(or $(ONLY),peers)),hdf5 adios2)

.PHONY: bench bench-cluster bench-transactions bench-staging bench-tables bench-files bench-replay bench-clients bench-library bench-peers

bench: $(addprefix $(BENCH)/,$(BENCH_PROGRAMS)) $(PACKAGE)
	@$(VENV)/bin/python bench/run.py --programs $(BENCH) --peers "$(PEERS)" --disk "$(DISK)" \
		--rounds "$(ROUNDS)" --bind "$(BIND)" --only "$(ONLY)"

bench-cluster: $(BENCH)/cluster_rank
	@scripts/debian-packages iperf3 fio
	@$(PYTHON) bench/cluster.py --programs $(BENCH) --disk "$(DISK)" --size "$(SIZE)" \
		--rounds "$(ROUNDS)" --only "$(ONLY)"

bench-transactions: bench-clients
	@$(PYTHON) bench/transactions.py --programs $(BENCH) --disk "$(DISK)" --servers $(SERVERS) \
		--rounds "$(ROUNDS)" --only "$(ONLY)"

bench-staging: bench-clients $(BENCH)/delay $(if $(findstring follow,$(or $(ONLY),follow)),$(BENCH)/sst)
	@scripts/debian-packages iperf3 iproute2
	@$(PYTHON) bench/staging.py --programs $(BENCH) --disk "$(DISK)" --rounds "$(ROUNDS)" --only "$(ONLY)"

bench-tables: bench-clients
	@scripts/debian-packages redis-server rocksdb-tools librocksdb-dev libfabric1 $(if $(shell command -v mvn),,maven)
	@$(PYTHON) bench/tables.py --programs $(BENCH) --disk "$(DISK)" --rounds "$(ROUNDS)" --only "$(ONLY)"

bench-files: $(BENCH)/posix bench-library
	@$(PYTHON) bench/posix_files.py --programs $(BENCH) --disk "$(DISK)" --size "$(SIZE)" \
		--rounds "$(ROUNDS)" --only "$(ONLY)"

bench-replay: bench-library
	@scripts/debian-packages openmpi-bin libopenmpi-dev netpipe-openmpi lammps hpcc libfabric1
	@mpicc.openmpi -O2 -Wall -Wextra -Werror -o $(BENCH)/wildcard bench/wildcard.c
	@$(PYTHON) bench/replay.py --programs $(BENCH) --disk "$(DISK)" --rounds "$(ROUNDS)" --only "$(ONLY)"

# With the C library, so that cargo chooses the same features and builds no dependency again.
bench-clients: bench-library
	@$(CARGO) build --quiet --release --locked -p millpond-bench-clients -p millpond-c -p millpond-cli
	@cp target/release/clients target/release/ycsb $(BENCH)

bench-library:
	@$(MAKE) --no-print-directory install PREFIX=$(BENCH)/prefix DESTDIR= MPICC=

bench-peers:
	@sh bench/peers.sh "$(PEERS)"

$(BENCH)/speed $(BENCH)/footprint $(BENCH)/cluster_rank: $(BENCH)/%: bench/%.c bench-library
	@$(BENCH_CC) -I$(BENCH)/prefix/include -L$(BENCH)/prefix/lib -Wl,-rpath,'$$ORIGIN/prefix/lib' -lmillpond

$(BENCH)/files $(BENCH)/delay $(BENCH)/posix: $(BENCH)/%: bench/%.c bench/ranks.h
	@$(BENCH_CC)

$(BENCH)/hdf5: bench/hdf5.c bench-peers
	@$(BENCH_CC) $(BENCH_PEER_FLAGS) -lhdf5

$(BENCH)/adios2: bench/adios2.c bench-peers
	@$(BENCH_CC) -DADIOS2_USE_MPI $(BENCH_PEER_FLAGS) -ladios2_c_mpi -ladios2_c -lmpi

$(BENCH)/sst: bench/sst.c bench-peers
	@$(BENCH_CC) $(BENCH_PEER_FLAGS) -ladios2_c

include bench/pytorch.mk
