/* Communicators, for the files that make them. */
#ifndef MILLPOND_COMM_H
#define MILLPOND_COMM_H

#include "group.h"

#pragma GCC visibility push(hidden)

/* Contexts below those of replay_unique. CONTEXT_MEETING carries what processes tell each other to make a
 * communicator where they share no collective call. */
enum { CONTEXT_WORLD, CONTEXT_WORLD_COLLECTIVE, CONTEXT_SELF, CONTEXT_SELF_COLLECTIVE, CONTEXT_MEETING };

/* One member draws them and tells the others. Communicators that share no member may share them. */
struct contexts {
    uint64_t point_to_point, collective;
};

/* Flat, so that a duplicate is one copy. */
struct topology {
    /* What `values` holds, in two lists and sometimes as much again:
     *   MPI_CART        the dimensions, the periods, and the two neighbours along each axis
     *   MPI_GRAPH       the index and the edges
     *   MPI_DIST_GRAPH  the sources, the destinations, and the weights of both if it is weighted */
    int kind;
    int first_count, second_count;
    bool weighted;
    int values[];
};

void comm_start(int rank, int size);
struct contexts contexts_draw(void);
/* Collective over both groups of an intercommunicator. */
struct contexts contexts_agree(const struct comm *comm);

/* A real communicator with the error handler of `parent` and no attributes. */
MPI_Comm comm_stand_in(const struct comm *parent);
/* Copies `ranks`, which include this process. */
struct comm *comm_new(MPI_Comm stand_in, const int *ranks, int size, struct contexts contexts);
/* Makes a new communicator an intercommunicator. Copies `ranks`. */
void comm_set_remote(struct comm *comm, const int *ranks, int size);
/* Every process of `comm`, in an order that both groups of an intercommunicator agree on, fit only for the layer's
 * collectives. The caller frees its `ranks`. */
struct comm comm_everyone(const struct comm *comm);

struct topology *topology_new(int kind, int first_count, int second_count, bool weighted);
/* Takes NULL too. */
struct topology *topology_copy(const struct topology *topology);
/* Raises MPI_ERR_TOPOLOGY unless the communicator's is of this kind. */
int topology_find(MPI_Comm handle, int kind, struct comm **comm);
/* Collective: gives the first `size` members of `parent` a communicator that owns `topology`. */
MPI_Comm topology_apply(struct comm *parent, int size, struct topology *topology);

/* The rank by which point-to-point calls know a process. */
static inline int comm_place(struct comm *comm, int world_rank) {
    if (UNLIKELY(!comm->places)) comm->places = ranks_places(comm->peers, comm->peer_count);
    return comm->places[world_rank];
}

#pragma GCC visibility pop

#endif
