/* The collectives that the layer itself needs. All members of the communicator call them in the same order. */
#ifndef MILLPOND_COLLECTIVE_H
#define MILLPOND_COLLECTIVE_H

#include <stdint.h>

struct comm;

void coll_barrier(struct comm *comm);
void coll_bcast_bytes(struct comm *comm, void *data, uint64_t bytes, int root);
/* `mine` may be this rank's own place in `all`. */
void coll_allgather_bytes(struct comm *comm, const void *mine, void *all, uint64_t bytes_each);

#endif
