/* Open MPI's Fortran bindings of the calls that take a datatype for each peer. Its own look into the communicator for
 * the number of peers, and would find the stand-in's one. */
#include <stdlib.h>

#include "layer.h"

#ifdef OPEN_MPI

/* The common blocks whose addresses mean MPI_IN_PLACE and MPI_BOTTOM. */
extern char mpi_fortran_in_place_[] __attribute__((weak, visibility("default")));
extern char mpi_fortran_bottom_[] __attribute__((weak, visibility("default")));

_Static_assert(sizeof(MPI_Fint) == sizeof(int), "Fortran's arrays of counts are passed on as they are");

struct side {
    void *buffer;
    MPI_Datatype *types;
};

static struct side convert(void *buffer, const MPI_Fint *types, int peers) {
    if (buffer && buffer == mpi_fortran_in_place_) return (struct side){MPI_IN_PLACE, NULL};
    if (buffer == mpi_fortran_bottom_) buffer = MPI_BOTTOM;
    struct side side = {buffer, layer_allocate(peers * sizeof *side.types)};
    for (int peer = 0; peer < peers; peer++) side.types[peer] = PMPI_Type_f2c(types[peer]);
    return side;
}

/* What is wrong with the communicator is left for the call itself to raise. */
static struct neighbours peers_of(MPI_Comm handle, bool by_topology) {
    struct neighbours peers = {0};
    const struct comm *comm = handle == MPI_COMM_WORLD ? &comm_world : table_find(&comm_table, (uintptr_t)handle);
    if (comm && !by_topology) peers.source_count = peers.destination_count = comm->peer_count;
    if (comm && by_topology && comm->topology) comm_neighbours(comm, &peers);
    return peers;
}

#define PARAMETERS(Place) \
    void *out_buffer, const int *out_counts, const Place *out_places, const MPI_Fint *out_types, void *in_buffer, \
        const int *in_counts, const Place *in_places, const MPI_Fint *in_types, const MPI_Fint *number

/* The layer has done with the arrays when the call returns, also if it is non-blocking. */
#define CALL(function, by_topology, ...) \
    MPI_Comm comm = PMPI_Comm_f2c(*number); \
    struct neighbours peers = peers_of(comm, by_topology); \
    struct side out = convert(out_buffer, out_types, peers.destination_count); \
    struct side in = convert(in_buffer, in_types, peers.source_count); \
    int result = function(out.buffer, out_counts, out_places, out.types, in.buffer, in_counts, in_places, in.types, \
                          comm, ##__VA_ARGS__); \
    free(out.types); \
    free(in.types); \
    if (error) *error = result

/* mpi_f08 calls ompi_NAME_f. The older bindings use these names. */
#define ALIAS(name, alias_name) EXPORT __typeof__(ompi_##name##_f) alias_name __attribute__((alias("ompi_" #name "_f")))
#define ALIASES(name) \
    ALIAS(name, mpi_##name##_); \
    ALIAS(name, pmpi_##name##_)

#define BINDINGS(name, blocking, started, Place, by_topology) \
    EXPORT void ompi_##name##_f(PARAMETERS(Place), MPI_Fint *error) { CALL(blocking, by_topology); } \
    EXPORT void ompi_i##name##_f(PARAMETERS(Place), MPI_Fint *request_number, MPI_Fint *error) { \
        MPI_Request request; \
        CALL(started, by_topology, &request); \
        if (result == MPI_SUCCESS) *request_number = PMPI_Request_c2f(request); \
    } \
    ALIASES(name); \
    ALIASES(i##name)

BINDINGS(alltoallw, PMPI_Alltoallw, PMPI_Ialltoallw, int, false);
BINDINGS(neighbor_alltoallw, PMPI_Neighbor_alltoallw, PMPI_Ineighbor_alltoallw, MPI_Aint, true);

#endif
