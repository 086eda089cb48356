/* What all kinds of topology share. None reorders ranks. */
#include <stdlib.h>
#include <string.h>

#include "comm.h"

static size_t topology_bytes(const struct topology *topology) {
    size_t values = (size_t)topology->first_count + (size_t)topology->second_count;
    return sizeof *topology + values * (topology->weighted || topology->kind == MPI_CART ? 2 : 1) * sizeof(int);
}

struct topology *topology_new(int kind, int first_count, int second_count, bool weighted) {
    struct topology head = {kind, first_count, second_count, weighted};
    return memcpy(layer_allocate(topology_bytes(&head)), &head, sizeof head);
}

struct topology *topology_copy(const struct topology *topology) {
    if (!topology) return NULL;
    size_t bytes = topology_bytes(topology);
    return memcpy(layer_allocate(bytes), topology, bytes);
}

int topology_find(MPI_Comm handle, int kind, struct comm **comm) {
    TRY(comm_find(handle, comm));
    if ((*comm)->topology && (*comm)->topology->kind == kind) return MPI_SUCCESS;
    const char *name = kind == MPI_CART ? "Cartesian" : kind == MPI_GRAPH ? "graph" : "distributed graph";
    return layer_error(*comm, MPI_ERR_TOPOLOGY, "the communicator has no %s topology", name);
}

MPI_Comm topology_apply(struct comm *parent, int size, struct topology *topology) {
    struct contexts contexts = contexts_agree(parent);
    if (parent->rank >= size) {
        free(topology);
        return MPI_COMM_NULL;
    }
    struct comm *comm = comm_new(comm_stand_in(parent), parent->ranks, size, contexts);
    comm->topology = topology;
    return comm->handle;
}

int comm_neighbours(const struct comm *comm, struct neighbours *neighbours) {
    const struct topology *topology = comm->topology;
    if (!topology) return layer_error(comm, MPI_ERR_TOPOLOGY, "the communicator has no topology");
    const int *values = topology->values;
    int first = topology->first_count;
    if (topology->kind == MPI_CART) {
        *neighbours = (struct neighbours){2 * first, 2 * first, values + 2 * first, values + 2 * first, true};
    } else if (topology->kind == MPI_GRAPH) {
        int begin = comm->rank ? values[comm->rank - 1] : 0, count = values[comm->rank] - begin;
        *neighbours = (struct neighbours){count, count, values + first + begin, values + first + begin, false};
    } else {
        *neighbours = (struct neighbours){first, topology->second_count, values, values + first, false};
    }
    return MPI_SUCCESS;
}

SERVE(Topo_test, (MPI_Comm handle, int *kind), (handle, kind)) {
    struct comm *comm;
    TRY(comm_find(handle, &comm));
    *kind = comm->topology ? comm->topology->kind : MPI_UNDEFINED;
    return MPI_SUCCESS;
}
