/* The collectives that only move data. */
#include <stdlib.h>

#include "coll.h"

/* A tree saves messages but passes bytes on, and so logs them, several times. It is for many ranks and small pieces. */
#define TREE_RANKS_MIN 5
#define TREE_PIECE_BYTES_MAX 1024

static bool suits_tree(const struct comm *comm, uint64_t bytes_each, const MPI_Request *request) {
    return !request && comm->size >= TREE_RANKS_MIN && bytes_each > 0 && bytes_each <= TREE_PIECE_BYTES_MAX;
}

static struct piece even_whole(const struct comm *comm, const struct layout *all) {
    return (struct piece){(void *)all->buffer, all->count * comm->size, all->type};
}

/* Each rank begins with its neighbour, so that not all address the same one at once. */
static void send_to_others(const struct comm *comm, int tag, const struct layout *out) {
    for (int distance = 1; distance < comm->size; distance++) {
        int to = (comm->rank + distance) % comm->size;
        piece_send(comm, to, tag, layout_piece(out, to));
    }
}

static void send_same_to_others(const struct comm *comm, int tag, struct piece piece) {
    if (piece_bytes(piece) == 0) return;
    void *packed = piece_packed(piece);
    for (int distance = 1; distance < comm->size; distance++)
        coll_send(comm, (comm->rank + distance) % comm->size, tag, packed, piece_bytes(piece));
    piece_close(piece, packed, 0);
}

static struct exchange *receive_from_others(struct comm *comm, int tag, const struct layout *in) {
    struct exchange *exchange = exchange_begin(comm, comm->size - 1);
    for (int distance = 1; distance < comm->size; distance++) {
        int from = (comm->rank - distance + comm->size) % comm->size;
        exchange_receive(exchange, from, tag, layout_piece(in, from));
    }
    return exchange;
}

static int receive_one(struct comm *comm, int from, int tag, struct piece piece, MPI_Request *request) {
    struct exchange *exchange = exchange_begin(comm, 1);
    exchange_receive(exchange, from, tag, piece);
    return exchange_end(exchange, request);
}

static int receive_none(struct comm *comm, MPI_Request *request) {
    if (request) *request = request_make(comm, NULL, 0, NULL, NULL);
    return MPI_SUCCESS;
}

int coll_synchronize(MPI_Comm handle, MPI_Request *request) {
    struct comm *comm;
    TRY(comm_find_intra(handle, &comm));
    if (!request) {
        coll_barrier(comm);
        return MPI_SUCCESS;
    }
    static char ignored;
    struct layout token = {LAYOUT_WHOLE, &ignored, 1, .type = datatype_find(MPI_BYTE)};
    send_same_to_others(comm, TAG_BARRIER, (struct piece){&(char){0}, 1, token.type});
    return exchange_end(receive_from_others(comm, TAG_BARRIER, &token), request);
}

int coll_bcast(struct layout *data, int root, MPI_Comm handle, MPI_Request *request) {
    struct comm *comm;
    TRY(comm_find_intra(handle, &comm));
    TRY(coll_check_root(comm, root));
    TRY(layout_check(comm, data, 1));
    struct piece piece = layout_piece(data, 0);
    bool is_root = comm->rank == root;
    if (!request) {
        void *packed = is_root ? piece_packed(piece) : piece_room(piece);
        coll_bcast_bytes(comm, packed, piece_bytes(piece), root);
        piece_close(piece, packed, is_root ? 0 : piece_bytes(piece));
        return MPI_SUCCESS;
    }
    if (!is_root) return receive_one(comm, root, TAG_BCAST, piece, request);
    send_same_to_others(comm, TAG_BCAST, piece);
    return receive_none(comm, request);
}

/* Checks the buffers of a collective between every rank's `mine` and the `all` of some, and finds this rank's piece. */
static int find_own(const struct comm *comm, struct layout *mine, struct layout *all, bool has_all, struct piece *own) {
    if (has_all) TRY(layout_check(comm, all, comm->size));
    bool in_place = has_all && mine->buffer == MPI_IN_PLACE;
    if (!in_place) TRY(layout_check(comm, mine, 1));
    *own = layout_piece(in_place ? all : mine, comm->rank);
    return MPI_SUCCESS;
}

int coll_gather(struct layout *mine, struct layout *all, int root, MPI_Comm handle, MPI_Request *request) {
    struct comm *comm;
    struct piece own;
    TRY(comm_find_intra(handle, &comm));
    TRY(coll_check_root(comm, root));
    bool is_root = comm->rank == root;
    TRY(find_own(comm, mine, all, is_root, &own));
    if (is_root) {
        piece_copy(layout_piece(all, root), own);
        own = layout_piece(all, root);
    }
    /* In the v form only the root knows all the counts. */
    if (all->shape == LAYOUT_EVEN && suits_tree(comm, piece_bytes(own), request)) {
        void *packed = piece_packed(own), *room = is_root ? piece_room(even_whole(comm, all)) : NULL;
        tree_gather(comm, packed, room, piece_bytes(own), root);
        piece_close(own, packed, 0);
        if (is_root) piece_close(even_whole(comm, all), room, piece_bytes(own) * comm->size);
        return MPI_SUCCESS;
    }
    if (is_root) return exchange_end(receive_from_others(comm, TAG_GATHER, all), request);
    piece_send(comm, root, TAG_GATHER, own);
    return receive_none(comm, request);
}

int coll_scatter(struct layout *all, struct layout *mine, int root, MPI_Comm handle, MPI_Request *request) {
    struct comm *comm;
    struct piece own;
    TRY(comm_find_intra(handle, &comm));
    TRY(coll_check_root(comm, root));
    bool is_root = comm->rank == root;
    TRY(find_own(comm, mine, all, is_root, &own));
    uint64_t bytes_each = piece_bytes(is_root ? layout_piece(all, root) : own);
    bool by_tree = all->shape == LAYOUT_EVEN && suits_tree(comm, bytes_each, request);
    if (!is_root) {
        if (!by_tree) return receive_one(comm, root, TAG_SCATTER, own, request);
        void *room = piece_room(own);
        tree_scatter(comm, NULL, room, bytes_each, root);
        piece_close(own, room, bytes_each);
        return MPI_SUCCESS;
    }
    if (by_tree) {
        void *packed = piece_packed(even_whole(comm, all));
        tree_scatter(comm, packed, NULL, bytes_each, root);
        piece_close(even_whole(comm, all), packed, 0);
    } else {
        send_to_others(comm, TAG_SCATTER, all);
    }
    piece_copy(own, layout_piece(all, root));
    return receive_none(comm, request);
}

/* Returns false, having done nothing, if the pieces are too large. */
static bool allgather_by_tree(const struct comm *comm, const struct layout *all) {
    uint64_t *starts = layer_allocate((comm->size + 1) * sizeof *starts);
    starts[0] = 0;
    for (int rank = 0; rank < comm->size; rank++)
        starts[rank + 1] = starts[rank] + piece_bytes(layout_piece(all, rank));
    /* This tree passes on no more bytes than direct sends would, but it copies them twice more. */
    bool suits = starts[comm->size] <= (uint64_t)comm->size * TREE_PIECE_BYTES_MAX;
    if (suits) {
        char *packed = layer_allocate(starts[comm->size]);
        struct piece own = layout_piece(all, comm->rank);
        datatype_pack(own.type, own.buffer, own.count, packed + starts[comm->rank]);
        tree_allgather(comm, packed, starts);
        for (int rank = 0; rank < comm->size; rank++) {
            struct piece piece = layout_piece(all, rank);
            datatype_unpack(piece.type, piece.buffer, packed + starts[rank], piece_bytes(piece));
        }
        free(packed);
    }
    free(starts);
    return suits;
}

int coll_allgather(struct layout *mine, struct layout *all, MPI_Comm handle, MPI_Request *request) {
    struct comm *comm;
    struct piece own;
    TRY(comm_find_intra(handle, &comm));
    TRY(find_own(comm, mine, all, true, &own));
    piece_copy(layout_piece(all, comm->rank), own);
    if (!request && comm->size >= TREE_RANKS_MIN && allgather_by_tree(comm, all)) return MPI_SUCCESS;
    struct exchange *exchange = receive_from_others(comm, TAG_ALLGATHER, all);
    send_same_to_others(comm, TAG_ALLGATHER, own);
    return exchange_end(exchange, request);
}

int coll_alltoall(struct layout *out, struct layout *in, MPI_Comm handle, MPI_Request *request) {
    struct comm *comm;
    TRY(comm_find_intra(handle, &comm));
    TRY(layout_check(comm, in, comm->size));
    if (out->buffer == MPI_IN_PLACE) {
        /* A send has copied its data when it returns. */
        send_to_others(comm, TAG_ALLTOALL, in);
        return exchange_end(receive_from_others(comm, TAG_ALLTOALL, in), request);
    }
    TRY(layout_check(comm, out, comm->size));
    struct exchange *exchange = receive_from_others(comm, TAG_ALLTOALL, in);
    send_to_others(comm, TAG_ALLTOALL, out);
    piece_copy(layout_piece(in, comm->rank), layout_piece(out, comm->rank));
    return exchange_end(exchange, request);
}
