/* What the collectives are made of.
 *
 * Members start their collectives in one order, and each makes all the sends and posts all the receives of one before
 * it starts the next. Messages do not overtake, so they match without a sequence number. No receive is a wildcard, so
 * nothing is logged but payloads. A send never waits, so no order of sends and receives can deadlock. */
#ifndef MILLPOND_COLL_H
#define MILLPOND_COLL_H

#include "collective.h"
#include "layer.h"

#pragma GCC visibility push(hidden)

/* With a tag each, ranks that call different collectives wait rather than take each other's data. */
enum coll_tag {
    TAG_BARRIER,
    TAG_BCAST,
    TAG_GATHER,
    TAG_SCATTER,
    TAG_ALLGATHER,
    TAG_ALLTOALL,
    TAG_REDUCE,
    TAG_ALLREDUCE,
    TAG_REDUCE_SCATTER,
    TAG_SCAN,
    /* The last, since Cartesian directions are added to it. */
    TAG_NEIGHBOUR,
};

static inline void coll_send(const struct comm *comm, int to, int tag, const void *data, uint64_t bytes) {
    replay_send(comm->ranks[to], comm->collective_context, tag, data, bytes);
}

static inline replay_request coll_post(const struct comm *comm, int from, int tag, void *buffer, uint64_t capacity) {
    return replay_receive(comm->ranks[from], comm->collective_context, tag, buffer, capacity);
}

/* Returns the length of the message, or ends the job if it is over `capacity`. */
uint64_t coll_wait(replay_request request, uint64_t capacity);

static inline uint64_t coll_receive(const struct comm *comm, int from, int tag, void *buffer, uint64_t capacity) {
    return coll_wait(coll_post(comm, from, tag, buffer, capacity), capacity);
}

/* ---- The program's buffers (coll_piece.c) ---- */

/* Elements in memory. */
struct piece {
    void *buffer;
    MPI_Count count;
    struct datatype *type;
};

static inline uint64_t piece_bytes(struct piece piece) { return piece.count * piece.type->size; }

static inline struct piece piece_part(struct piece whole, MPI_Count first, MPI_Count count) {
    return (struct piece){datatype_element(whole.type, whole.buffer, first), count, whole.type};
}

/* The piece's packed bytes, and room for them: its own memory if that is dense. piece_close frees either, after
 * unpacking the first `bytes`. */
void *piece_packed(struct piece piece);
void *piece_room(struct piece piece);
void piece_close(struct piece piece, void *packed, uint64_t bytes);

void piece_copy(struct piece to, struct piece from);
/* An empty piece is neither sent nor received. */
void piece_send(const struct comm *comm, int to, int tag, struct piece piece);
void piece_receive(const struct comm *comm, int from, int tag, struct piece piece);

/* One of the program's arrays of counts or displacements, which are wider in the large-count calls. */
struct numbers {
    const void *array;
    size_t width;
};
#define NUMBERS(array) ((struct numbers){array, sizeof *(array)})

static inline MPI_Count number_at(struct numbers numbers, int index) {
    return numbers.width == sizeof(int) ? ((const int *)numbers.array)[index]
                                        : ((const MPI_Count *)numbers.array)[index];
}

/* How a buffer divides into one piece for each peer. */
struct layout {
    enum {
        /* Every peer's piece is the whole buffer. */
        LAYOUT_WHOLE,
        /* `count` elements each, in turn. */
        LAYOUT_EVEN,
        /* The v forms: `places` are in elements. */
        LAYOUT_PLACED,
        /* The w forms: `places` are in bytes, and each piece has its own type. */
        LAYOUT_TYPED,
    } shape;
    const void *buffer;
    MPI_Count count;
    struct numbers counts, places;
    MPI_Datatype handle;
    const MPI_Datatype *handles;
    /* What layout_check found for `handle`. */
    struct datatype *type;
};

/* Raises an error unless all of the first `peers` pieces are valid. It must precede layout_piece. */
int layout_check(const struct comm *comm, struct layout *layout, int peers);
struct piece layout_piece(const struct layout *layout, int peer);
int coll_check_root(const struct comm *comm, int root);

/* ---- Direct algorithms (coll_exchange.c) ---- */

/* Receives that are waited for together, now or by the program. The non-blocking collectives are all direct: to pass
 * on what has arrived would make the order of a rank's sends depend on timing. */
struct exchange;

struct exchange *exchange_begin(struct comm *comm, int receives_max);
void exchange_receive(struct exchange *exchange, int from, int tag, struct piece piece);
/* Has `then(state)` run once everything has been received. It must not send. */
void exchange_then(struct exchange *exchange, void (*then)(void *), void *state);
/* Waits, or with `request` not NULL makes one. Returns MPI_SUCCESS. */
int exchange_end(struct exchange *exchange, MPI_Request *request);

/* ---- Trees over packed bytes (coll_trees.c) ---- */

/* `all` matters only at the root. */
void tree_gather(const struct comm *comm, const void *mine, void *all, uint64_t bytes_each, int root);
void tree_scatter(const struct comm *comm, const void *all, void *mine, uint64_t bytes_each, int root);
/* Rank R's bytes go from `starts[R]` to `starts[R + 1]` of `all`. This rank's are there already. */
void tree_allgather(const struct comm *comm, char *all, const uint64_t *starts);

/* ---- The collectives that move data (coll_move.c, coll_neighbours.c). `request` is NULL in blocking ones. ---- */

int coll_synchronize(MPI_Comm handle, MPI_Request *request);
int coll_bcast(struct layout *data, int root, MPI_Comm handle, MPI_Request *request);
int coll_gather(struct layout *mine, struct layout *all, int root, MPI_Comm handle, MPI_Request *request);
int coll_scatter(struct layout *all, struct layout *mine, int root, MPI_Comm handle, MPI_Request *request);
int coll_allgather(struct layout *mine, struct layout *all, MPI_Comm handle, MPI_Request *request);
int coll_alltoall(struct layout *out, struct layout *in, MPI_Comm handle, MPI_Request *request);
int coll_neighbours(struct layout *out, struct layout *in, MPI_Comm handle, MPI_Request *request);

#pragma GCC visibility pop

#endif
