/* Opening a store by communicator. This is inline, so the library links no MPI and serves every MPI. */
#ifndef MILLPOND_MPI_H
#define MILLPOND_MPI_H

#include <mpi.h>
#include <stdio.h>

#include "millpond.h"

/* Collective over `comm`, whose ranks become the group. It succeeds on every rank or on none.
 * `comm` is not used after the call. Options: any setting, mode=r and run=. */
static inline int millpond_open_mpi(const char *path, MPI_Comm comm, const char *options,
                                    millpond_store **store)
{
    int begun = 0, ended = 0, rank = 0, size = 0, status = MILLPOND_OK, mine[2], worst[2];
    uint64_t nonce = 0;
    char message[128];

    if (store)
        *store = NULL;
    MPI_Initialized(&begun);
    MPI_Finalized(&ended);
    if (!begun || ended)
        return millpond_fail(MILLPOND_ERR_INVALID, "MPI is not running; open the store after MPI_Init");
    if (comm == MPI_COMM_NULL || MPI_Comm_rank(comm, &rank) || MPI_Comm_size(comm, &size))
        return millpond_fail(MILLPOND_ERR_INVALID, "the communicator is null or not valid");

    if (rank == 0)
        status = millpond_nonce(&nonce);
    if (MPI_Bcast(&nonce, 1, MPI_UINT64_T, 0, comm))
        status = millpond_fail(MILLPOND_ERR_UNAVAILABLE, "MPI_Bcast failed while opening the store");
    if (status == MILLPOND_OK)
        status = millpond_open_nonce(path, nonce, rank, size, options, store);

    /* Otherwise the other ranks would wait in their first step for a member that never joined. */
    mine[0] = status;
    mine[1] = rank;
    if (MPI_Allreduce(mine, worst, 1, MPI_2INT, MPI_MAXLOC, comm)) {
        worst[0] = MILLPOND_ERR_UNAVAILABLE;
        worst[1] = rank;
    }
    if (status != MILLPOND_OK || worst[0] == MILLPOND_OK)
        return status;
    if (store) {
        millpond_abandon(*store);
        *store = NULL;
    }
    snprintf(message, sizeof message, "rank %d could not open the store; its last error says why", worst[1]);
    return millpond_fail(worst[0], message);
}

#endif
