/* The collectives that are not served. Open MPI 4 has the persistent ones as extensions. */
#include "layer.h"

#define PERSISTENT(name) \
    REFUSE(MPI_##name##_init, "a persistent collective"); \
    REFUSE(MPI_##name##_init_c, "a persistent collective"); \
    REFUSE(MPIX_##name##_init, "a persistent collective")

PERSISTENT(Allgather);
PERSISTENT(Allgatherv);
PERSISTENT(Allreduce);
PERSISTENT(Alltoall);
PERSISTENT(Alltoallv);
PERSISTENT(Alltoallw);
PERSISTENT(Barrier);
PERSISTENT(Bcast);
PERSISTENT(Exscan);
PERSISTENT(Gather);
PERSISTENT(Gatherv);
PERSISTENT(Neighbor_allgather);
PERSISTENT(Neighbor_allgatherv);
PERSISTENT(Neighbor_alltoall);
PERSISTENT(Neighbor_alltoallv);
PERSISTENT(Neighbor_alltoallw);
PERSISTENT(Reduce);
PERSISTENT(Reduce_scatter);
PERSISTENT(Reduce_scatter_block);
PERSISTENT(Scan);
PERSISTENT(Scatter);
PERSISTENT(Scatterv);

REFUSE(MPIX_Allreduce_enqueue, "a collective on a GPU stream");
REFUSE(MPIX_Allreduce_enqueue_c, "a collective on a GPU stream");
