/* Reductions in which every operand goes straight to each rank whose result it is part of. */
#include <stdlib.h>

#include "reduce.h"

struct operand {
    struct piece piece;
    struct scratch scratch;
};

/* The last rank's operand is received into the result, and the others are applied to it from the right. */
struct fold {
    struct op *op;
    struct piece result;
    int count;
    struct operand others[];
};

void reduce_send(const struct reduction *reduction, int tag, int first, int end) {
    const struct comm *comm = reduction->comm;
    struct piece mine = reduction->mine;
    if (piece_bytes(mine) == 0) return;
    void *packed = piece_packed(mine);
    for (int to = first; to < end; to++)
        if (to != comm->rank) coll_send(comm, to, tag, packed, piece_bytes(mine));
    piece_close(mine, packed, 0);
}

static void finish(void *state) {
    struct fold *fold = state;
    for (int rank = fold->count - 1; rank >= 0; rank--) {
        op_apply(fold->op, fold->others[rank].piece, fold->result);
        scratch_free(&fold->others[rank].scratch);
    }
    op_release(fold->op);
    datatype_release(fold->result.type);
    free(fold);
}

static bool overlap(struct piece a, struct piece b) {
    uintptr_t low = (uintptr_t)a.buffer, high = (uintptr_t)b.buffer;
    return !a.type->dense || (low < high ? high - low : low - high) < piece_bytes(a);
}

int reduce_collect(const struct reduction *reduction, int tag, int ranks, MPI_Request *request) {
    struct comm *comm = reduction->comm;
    struct piece mine = reduction->mine, result = reduction->result;
    if (ranks == 0 || piece_bytes(result) == 0) return exchange_end(exchange_begin(comm, 0), request);

    int last = ranks - 1;
    struct fold *fold = layer_allocate(sizeof *fold + last * sizeof *fold->others);
    *fold = (struct fold){op_hold(reduction->op), result, last};
    datatype_hold(result.type);
    /* Under MPI_IN_PLACE, this rank's operand must be out of the way before anything is received. */
    struct scratch spare = {0};
    if (comm->rank <= last) {
        struct scratch *scratch = comm->rank == last ? &spare : &fold->others[comm->rank].scratch;
        scratch->allocated = NULL;
        bool placed = comm->rank == last && mine.buffer == result.buffer;
        if (!placed && overlap(mine, result)) {
            mine = scratch_piece(scratch, mine);
            piece_copy(mine, reduction->mine);
        }
        if (comm->rank == last)
            piece_copy(result, mine);
        else
            fold->others[comm->rank].piece = mine;
    }
    scratch_free(&spare);

    struct exchange *exchange = exchange_begin(comm, ranks);
    for (int from = 0; from < ranks; from++) {
        if (from == comm->rank) continue;
        if (from < last) fold->others[from].piece = scratch_piece(&fold->others[from].scratch, result);
        exchange_receive(exchange, from, tag, from < last ? fold->others[from].piece : result);
    }
    exchange_then(exchange, finish, fold);
    return exchange_end(exchange, request);
}
