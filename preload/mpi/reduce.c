/* Reduce, allreduce, reduce-scatter and the scans: their checks, and their algorithms of several rounds. */
#include "reduce.h"

/* From this many bytes for each rank on, an allreduce saves more by dividing the work than its messages cost. */
#define SHARE_BYTES_MIN 8192
/* A reduce-scatter with no more than this for each of many ranks is cheaper as an allreduce. */
#define SMALL_SHARE_BYTES_MAX 64
#define SMALL_SHARE_RANKS_MIN 5

/* `result_count` is -1 on a rank that has no result buffer. */
static int prepare(struct reduction *reduction, struct comm *comm, struct operands operands, MPI_Count result_count) {
    struct datatype *type;
    bool in_place = operands.mine == MPI_IN_PLACE;
    if (result_count < 0 ? in_place : operands.result == MPI_IN_PLACE) {
        layer_error(comm, MPI_ERR_BUFFER, "MPI_IN_PLACE is not allowed here");
        return MPI_ERR_BUFFER;
    }
    void *mine = in_place ? operands.result : (void *)operands.mine;
    TRY(datatype_check(comm, mine, operands.count, operands.type, &type));
    if (result_count >= 0) TRY(datatype_check(comm, operands.result, result_count, operands.type, &type));
    *reduction = (struct reduction){comm, NULL, {mine, operands.count, type}, {operands.result, result_count, type}};
    return op_check(comm, operands.op, type, &reduction->op);
}

/* What a rank has combined so far. It moves between two buffers, because an operator overwrites its right operand. */
struct partial {
    const struct reduction *reduction;
    int tag;
    /* The program's operand at first, which must stay as it is unless it is also one of `buffers`. */
    struct piece value;
    struct piece buffers[2];
    struct scratch scratches[2];
};

/* The result's own buffer is one of the two, on a rank that has one. */
static void partial_begin(struct partial *partial, const struct reduction *reduction, int tag) {
    partial->reduction = reduction;
    partial->tag = tag;
    partial->value = reduction->mine;
    partial->buffers[0] = reduction->result.count < 0 ? (struct piece){0} : reduction->result;
    partial->buffers[1] = (struct piece){0};
    partial->scratches[0].allocated = partial->scratches[1].allocated = NULL;
}

static bool partial_is_in(const struct partial *partial, int which) {
    return partial->buffers[which].type && partial->buffers[which].buffer == partial->value.buffer;
}

static struct piece partial_spare(struct partial *partial) {
    int which = partial_is_in(partial, 0);
    if (!partial->buffers[which].type)
        partial->buffers[which] = scratch_piece(&partial->scratches[which], partial->value);
    return partial->buffers[which];
}

static void partial_send(const struct partial *partial, int to) {
    piece_send(partial->reduction->comm, to, partial->tag, partial->value);
}

/* value = value op theirs */
static void partial_append(struct partial *partial, int from) {
    struct piece theirs = partial_spare(partial);
    piece_receive(partial->reduction->comm, from, partial->tag, theirs);
    op_apply(partial->reduction->op, partial->value, theirs);
    partial->value = theirs;
}

/* value = theirs op value */
static void partial_prepend(struct partial *partial, int from) {
    if (!partial_is_in(partial, 0) && !partial_is_in(partial, 1)) {
        struct piece copy = partial_spare(partial);
        piece_copy(copy, partial->value);
        partial->value = copy;
    }
    struct piece theirs = partial_spare(partial);
    piece_receive(partial->reduction->comm, from, partial->tag, theirs);
    op_apply(partial->reduction->op, theirs, partial->value);
}

static void partial_take_result(struct partial *partial, int from) {
    partial->value = partial->reduction->result;
    piece_receive(partial->reduction->comm, from, partial->tag, partial->value);
}

static int partial_end(struct partial *partial) {
    if (partial->reduction->result.count >= 0) piece_copy(partial->reduction->result, partial->value);
    scratch_free(&partial->scratches[0]);
    scratch_free(&partial->scratches[1]);
    return MPI_SUCCESS;
}

int reduce_to_root(struct operands operands, int root, MPI_Comm handle, MPI_Request *request) {
    struct comm *comm;
    struct reduction reduction;
    TRY(comm_find_intra(handle, &comm));
    TRY(coll_check_root(comm, root));
    TRY(prepare(&reduction, comm, operands, comm->rank == root ? operands.count : -1));
    if (request) {
        reduce_send(&reduction, TAG_REDUCE, root, root + 1);
        return reduce_collect(&reduction, TAG_REDUCE, comm->rank == root ? comm->size : 0, request);
    }
    /* A binomial tree combines in the order of the ranks only if rank 0 is its top. */
    int size = comm->size, top = reduction.op->commutes ? root : 0, place = (comm->rank - top + size) % size;
    struct partial partial;
    partial_begin(&partial, &reduction, TAG_REDUCE);
    int reach = 1;
    for (; reach < size && !(place & reach); reach *= 2)
        if (place + reach < size) partial_append(&partial, (comm->rank + reach) % size);
    if (place || top != root) partial_send(&partial, place ? (comm->rank - reach + size) % size : root);
    if (comm->rank == root && top != root) partial_take_result(&partial, top);
    return partial_end(&partial);
}

/* Recursive doubling. Partners apply the operator to the same operands in the same order, so they get the same bits.
 * The first ranks pair up beforehand, to leave a power of two. */
static int allreduce_by_doubling(const struct reduction *reduction) {
    int rank = reduction->comm->rank, size = reduction->comm->size;
    int players = 1 << (31 - __builtin_clz(size)), pairs = size - players;
    bool paired = rank < 2 * pairs;
    struct partial partial;
    partial_begin(&partial, reduction, TAG_ALLREDUCE);
    if (paired && rank % 2 == 1) {
        partial_send(&partial, rank - 1);
        partial_take_result(&partial, rank - 1);
        return partial_end(&partial);
    }
    if (paired) partial_append(&partial, rank + 1);
    int player = paired ? rank / 2 : rank - pairs;
    for (int bit = 1; bit < players; bit *= 2) {
        int other = player ^ bit, partner = other < pairs ? 2 * other : other + pairs;
        partial_send(&partial, partner);
        (rank < partner ? partial_append : partial_prepend)(&partial, partner);
    }
    if (paired) partial_send(&partial, rank + 1);
    return partial_end(&partial);
}

static struct piece share_of(struct piece whole, int rank, int size) {
    MPI_Count each = whole.count / size, more = whole.count % size;
    return piece_part(whole, rank * each + (rank < more ? rank : more), each + (rank < more));
}

/* Each rank reduces one share and hands it round. It sends, and so logs, twice its operand, however many ranks. */
static int allreduce_by_shares(const struct reduction *whole) {
    struct comm *comm = whole->comm;
    int rank = comm->rank, size = comm->size;
    for (int to = (rank + 1) % size; to != rank; to = (to + 1) % size)
        piece_send(comm, to, TAG_ALLREDUCE, share_of(whole->mine, to, size));
    struct reduction own = {comm, whole->op, share_of(whole->mine, rank, size), share_of(whole->result, rank, size)};
    reduce_collect(&own, TAG_ALLREDUCE, size, NULL);

    struct exchange *exchange = exchange_begin(comm, size - 1);
    for (int from = (rank + 1) % size; from != rank; from = (from + 1) % size)
        exchange_receive(exchange, from, TAG_ALLREDUCE, share_of(whole->result, from, size));
    own.mine = own.result;
    reduce_send(&own, TAG_ALLREDUCE, rank + 1, size);
    reduce_send(&own, TAG_ALLREDUCE, 0, rank);
    return exchange_end(exchange, NULL);
}

int reduce_to_all(struct operands operands, MPI_Comm handle, MPI_Request *request) {
    struct comm *comm;
    struct reduction reduction;
    TRY(comm_find_intra(handle, &comm));
    TRY(prepare(&reduction, comm, operands, operands.count));
    if (request) {
        reduce_send(&reduction, TAG_ALLREDUCE, 0, comm->size);
        return reduce_collect(&reduction, TAG_ALLREDUCE, comm->size, request);
    }
    bool large = comm->size > 1 && operands.count >= comm->size &&
                 piece_bytes(reduction.mine) >= (uint64_t)comm->size * SHARE_BYTES_MIN;
    return large ? allreduce_by_shares(&reduction) : allreduce_by_doubling(&reduction);
}

int reduce_scatter(struct operands operands, const struct numbers *counts, MPI_Comm handle, MPI_Request *request) {
    struct comm *comm;
    struct reduction reduction;
    TRY(comm_find_intra(handle, &comm));
    if (counts && !counts->array) return layer_error(comm, MPI_ERR_COUNT, "the array of counts is null");
    MPI_Count each = operands.count, own_first = 0, own_count = 0;
    operands.count = 0;
    for (int rank = 0; rank < comm->size; rank++) {
        MPI_Count count = counts ? number_at(*counts, rank) : each;
        if (count < 0) return layer_error(comm, MPI_ERR_COUNT, "the count is %lld", (long long)count);
        if (rank == comm->rank) own_first = operands.count, own_count = count;
        operands.count += count;
    }
    TRY(prepare(&reduction, comm, operands, own_count));
    struct piece whole = reduction.mine, result = reduction.result;

    if (!request && comm->size >= SMALL_SHARE_RANKS_MIN &&
        piece_bytes(whole) <= (uint64_t)comm->size * SMALL_SHARE_BYTES_MAX) {
        struct scratch scratch;
        reduction.result = scratch_piece(&scratch, whole);
        allreduce_by_doubling(&reduction);
        piece_copy(result, piece_part(reduction.result, own_first, own_count));
        scratch_free(&scratch);
        return MPI_SUCCESS;
    }
    MPI_Count first = 0;
    for (int to = 0; to < comm->size; to++) {
        MPI_Count count = counts ? number_at(*counts, to) : each;
        if (to != comm->rank) piece_send(comm, to, TAG_REDUCE_SCATTER, piece_part(whole, first, count));
        first += count;
    }
    reduction.mine = piece_part(whole, own_first, own_count);
    return reduce_collect(&reduction, TAG_REDUCE_SCATTER, comm->size, request);
}

int reduce_scan(struct operands operands, bool inclusive, MPI_Comm handle, MPI_Request *request) {
    struct comm *comm;
    struct reduction reduction;
    TRY(comm_find_intra(handle, &comm));
    int rank = comm->rank, size = comm->size, first = inclusive ? 0 : 1;
    TRY(prepare(&reduction, comm, operands, rank < first && operands.mine != MPI_IN_PLACE ? -1 : operands.count));
    if (request) {
        reduce_send(&reduction, TAG_SCAN, rank + 1, size);
        return reduce_collect(&reduction, TAG_SCAN, rank + inclusive, request);
    }
    struct partial partial;
    partial_begin(&partial, &reduction, TAG_SCAN);
    /* An exclusive scan is an inclusive one of the operands moved up by one rank. */
    if (!inclusive && rank + 1 < size) partial_send(&partial, rank + 1);
    if (!inclusive && rank > 0) partial_take_result(&partial, rank - 1);
    for (int distance = 1; rank >= first && distance < size; distance *= 2) {
        if (rank + distance < size) partial_send(&partial, rank + distance);
        if (rank - distance >= first) partial_prepend(&partial, rank - distance);
    }
    return partial_end(&partial);
}
