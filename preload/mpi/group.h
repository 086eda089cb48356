/* Groups, and lists of world ranks in general. */
#ifndef MILLPOND_GROUP_H
#define MILLPOND_GROUP_H

#include "layer.h"

#pragma GCC visibility push(hidden)

struct group {
    int size;
    /* This process's place, or MPI_UNDEFINED. */
    int rank;
    /* The world rank of each member. */
    int ranks[];
};

/* Raises MPI_ERR_GROUP on `comm` for a handle that is no group. */
int group_find(const struct comm *comm, MPI_Group handle, const struct group **group);
/* A group for the program to free. Copies `ranks`. */
MPI_Group group_new(const int *ranks, int size);

static inline int *ranks_allocate(int size) { return layer_allocate((size_t)size * sizeof(int)); }
int *ranks_copy(const int *ranks, int size);
/* The place of `world_rank` in `ranks`, or MPI_UNDEFINED. */
int ranks_place(const int *ranks, int size, int world_rank);
/* The same for every world rank, for the caller to free. */
int *ranks_places(const int *ranks, int size);
/* MPI_IDENT, MPI_SIMILAR or MPI_UNEQUAL. */
int ranks_compare(const int *first, int first_size, const int *second, int second_size);

#pragma GCC visibility pop

#endif
