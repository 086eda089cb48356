/* Neighbourhood collectives. */
#include "coll.h"

int coll_neighbours(struct layout *out, struct layout *in, MPI_Comm handle, MPI_Request *request) {
    struct comm *comm;
    struct neighbours near;
    TRY(comm_find_intra(handle, &comm));
    TRY(comm_neighbours(comm, &near));
    TRY(layout_check(comm, out, near.destination_count));
    TRY(layout_check(comm, in, near.source_count));

    /* In a short periodic dimension both neighbours are one rank, so the tag tells the direction. What a rank sends
     * upwards arrives from below. */
    struct exchange *exchange = exchange_begin(comm, near.source_count);
    for (int i = 0; i < near.source_count; i++) {
        int from = near.sources[i], tag = TAG_NEIGHBOUR + (near.cartesian ? i ^ 1 : 0);
        if (from != MPI_PROC_NULL) exchange_receive(exchange, from, tag, layout_piece(in, i));
    }
    for (int i = 0; i < near.destination_count; i++) {
        int to = near.destinations[i], tag = TAG_NEIGHBOUR + (near.cartesian ? i : 0);
        if (to != MPI_PROC_NULL) piece_send(comm, to, tag, layout_piece(out, i));
    }
    return exchange_end(exchange, request);
}
