/* The collectives that move data: blocking or not, in place or not, with dense and spaced datatypes on either side. */
#include "check.h"

enum { RANKS_MAX = 16, COUNT_MAX = 1500, INTS_MAX = 2 * RANKS_MAX * (COUNT_MAX + 3), UNTOUCHED = -1 };

static MPI_Comm comm;
static int rank, size, root, count;
static bool started, in_place;

/* A buffer of ints that lie `stride` apart. Its piece for peer P is `counts[P]` of them from `places[P]` on. */
static struct side {
    int memory[INTS_MAX], expected[INTS_MAX];
    int stride, counts[RANKS_MAX], places[RANKS_MAX];
    MPI_Datatype type;
} out, in;

static int ints_used(void) { return 2 * size * (count + 3); }

static void clear(struct side *side) {
    for (int i = 0; i < ints_used(); i++) side->memory[i] = side->expected[i] = UNTOUCHED;
}

/* Uneven pieces lie in reverse order with gaps, and some are empty. `shift` must agree between the two ends. */
static void divide(struct side *side, bool uneven, int shift) {
    clear(side);
    for (int peer = 0; peer < size; peer++) {
        side->counts[peer] = !uneven ? count : (peer + shift) % 3 == 2 ? 0 : count + (peer + shift) % 3;
        side->places[peer] = uneven ? (size - 1 - peer) * (count + 3) : peer * count;
    }
}

static void single(struct side *side, int own_count) {
    clear(side);
    side->counts[0] = own_count;
    side->places[0] = 0;
}

static void write_piece(const struct side *side, int *ints, int piece, int from, int to) {
    for (int i = 0; i < side->counts[piece]; i++)
        ints[(side->places[piece] + i) * side->stride] = (from * RANKS_MAX + to) * 10000 + i;
}

static void put(struct side *side, int piece, int from, int to) { write_piece(side, side->memory, piece, from, to); }
static void expect(int piece, int from, int to) { write_piece(&in, in.expected, piece, from, to); }
static void verify(void) { CHECK(memcmp(in.memory, in.expected, ints_used() * sizeof(int)) == 0); }

static void bcast(bool uneven) {
    single(&in, count + uneven);
    if (rank == root) put(&in, 0, root, 0);
    expect(0, root, 0);
    CALL(started, MPI_Bcast, MPI_Ibcast, in.memory, in.counts[0], in.type, root, comm);
    verify();
}

static const void *prepare_gather(bool uneven, bool receives) {
    divide(&in, uneven, 0);
    single(&out, in.counts[rank]);
    for (int from = 0; receives && from < size; from++) expect(from, from, 0);
    if (receives && in_place) put(&in, rank, rank, 0);
    else put(&out, 0, rank, 0);
    return receives && in_place ? MPI_IN_PLACE : out.memory;
}

static void gather(bool uneven) {
    const void *mine = prepare_gather(uneven, rank == root);
    /* What only the root needs may be null elsewhere. */
    int *all = rank == root ? in.memory : NULL, *counts = rank == root ? in.counts : NULL;
    MPI_Datatype type = rank == root ? in.type : MPI_DATATYPE_NULL;
    if (uneven)
        CALL(started, MPI_Gatherv, MPI_Igatherv, mine, out.counts[0], out.type, all, counts, in.places, type, root,
             comm);
    else CALL(started, MPI_Gather, MPI_Igather, mine, count, out.type, all, count, type, root, comm);
    verify();
}

static void allgather(bool uneven) {
    const void *mine = prepare_gather(uneven, true);
    if (uneven)
        CALL(started, MPI_Allgatherv, MPI_Iallgatherv, mine, out.counts[0], out.type, in.memory, in.counts, in.places,
             in.type, comm);
    else CALL(started, MPI_Allgather, MPI_Iallgather, mine, count, out.type, in.memory, count, in.type, comm);
    verify();
}

static void scatter(bool uneven) {
    divide(&out, uneven, 0);
    single(&in, out.counts[rank]);
    for (int to = 0; rank == root && to < size; to++) put(&out, to, root, to);
    void *mine = in_place && rank == root ? MPI_IN_PLACE : in.memory;
    if (mine != MPI_IN_PLACE) expect(0, root, rank);
    if (uneven)
        CALL(started, MPI_Scatterv, MPI_Iscatterv, out.memory, out.counts, out.places, out.type, mine, in.counts[0],
             in.type, root, comm);
    else CALL(started, MPI_Scatter, MPI_Iscatter, out.memory, count, out.type, mine, count, in.type, root, comm);
    verify();
}

static const void *prepare_alltoall(bool uneven) {
    divide(&out, uneven, rank);
    divide(&in, uneven, rank);
    for (int peer = 0; peer < size; peer++) {
        put(in_place ? &in : &out, peer, rank, peer);
        expect(peer, peer, rank);
    }
    return in_place ? MPI_IN_PLACE : out.memory;
}

static void alltoall(bool uneven) {
    const void *mine = prepare_alltoall(uneven);
    if (uneven)
        CALL(started, MPI_Alltoallv, MPI_Ialltoallv, mine, out.counts, out.places, out.type, in.memory, in.counts,
             in.places, in.type, comm);
    else CALL(started, MPI_Alltoall, MPI_Ialltoall, mine, count, out.type, in.memory, count, in.type, comm);
    verify();
}

static void alltoallw(bool uneven) {
    const void *mine = prepare_alltoall(uneven);
    MPI_Datatype out_types[RANKS_MAX], in_types[RANKS_MAX];
    for (int peer = 0; peer < size; peer++) {
        out_types[peer] = out.type, in_types[peer] = in.type;
        out.places[peer] *= out.stride * sizeof(int), in.places[peer] *= in.stride * sizeof(int);
    }
    CALL(started, MPI_Alltoallw, MPI_Ialltoallw, mine, out.counts, out.places, out_types, in.memory, in.counts,
         in.places, in_types, comm);
    verify();
}

static void in_every_way(void (*collective)(bool), const char *name, MPI_Datatype spaced) {
    static const int counts[] = {0, 3, COUNT_MAX};
    for (int way = 0; way < 3 * 32; way++) {
        started = way & 1, in_place = way & 2, count = counts[way / 32], root = (way + way / 7) % size;
        out.stride = way & 4 ? 2 : 1, out.type = way & 4 ? spaced : MPI_INT;
        in.stride = way & 8 ? 2 : 1, in.type = way & 8 ? spaced : MPI_INT;
        snprintf(context, sizeof context, "%s, way %d", name, way);
        collective(way & 16);
    }
    passed(name);
}

/* Several are pending at once, end in another order, and outlive their datatype. */
static void overlapping(MPI_Datatype spaced) {
    MPI_Comm copy;
    MPI_Datatype type;
    MPI_Comm_dup(comm, &copy);
    MPI_Type_dup(spaced, &type);
    int values[4][4], ranks[RANKS_MAX];
    MPI_Request requests[5];
    for (int i = 0; i < 4; i++) {
        for (int j = 0; j < 4; j++) values[i][j] = rank == i % size ? 10 * i + j : UNTOUCHED;
        MPI_Ibcast(values[i], 2, type, i % size, copy, &requests[i]);
    }
    MPI_Ibarrier(copy, &requests[4]);
    MPI_Allgather(&rank, 1, MPI_INT, ranks, 1, MPI_INT, copy);
    MPI_Type_free(&type);
    for (int i = 4; i >= 0; i--) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    MPI_Comm_free(&copy);
    for (int i = 0; i < 4; i++) CHECK(values[i][0] == 10 * i && values[i][2] == 10 * i + 2);
    CHECK(ranks[size - 1] == size - 1);
    passed("overlapping");
}

static void neighbours(void) {
    MPI_Comm line;
    MPI_Cart_create(comm, 1, &size, &(int){false}, false, &line);
    int below = rank > 0 ? rank - 1 : UNTOUCHED, above = rank < size - 1 ? rank + 1 : UNTOUCHED;
    for (int later = 0; later < 2; later++) {
        int got[2] = {UNTOUCHED, UNTOUCHED}, sent[2] = {rank, 100 + rank};
        CALL(later, MPI_Neighbor_allgather, MPI_Ineighbor_allgather, &rank, 1, MPI_INT, got, 1, MPI_INT, line);
        CHECK(got[0] == below && got[1] == above);
        CALL(later, MPI_Neighbor_alltoall, MPI_Ineighbor_alltoall, sent, 1, MPI_INT, got, 1, MPI_INT, line);
        CHECK(got[0] == (below < 0 ? below : 100 + below) && got[1] == above);
    }
    MPI_Comm_free(&line);

    MPI_Comm ring;
    int previous = (rank + size - 1) % size, next = (rank + 1) % size, one = 1, got[2] = {UNTOUCHED, UNTOUCHED};
    MPI_Dist_graph_create_adjacent(comm, 1, &previous, &one, 1, &next, &one, MPI_INFO_NULL, false, &ring);
    MPI_Neighbor_allgatherv(&rank, 1, MPI_INT, got, &one, &one, MPI_INT, ring);
    CHECK(got[0] == UNTOUCHED && got[1] == previous);
    MPI_Datatype type = MPI_INT;
    MPI_Aint start = 0;
    MPI_Neighbor_alltoallw(&rank, &one, &start, &type, got, &one, &start, &type, ring);
    CHECK(got[0] == previous);
    MPI_Comm_free(&ring);
    passed("neighbours");
}

static void large_counts(void) {
#if MPI_VERSION >= 4
    MPI_Count counts[RANKS_MAX];
    MPI_Aint places[RANKS_MAX];
    int ranks[RANKS_MAX];
    for (int peer = 0; peer < size; peer++) counts[peer] = 1, places[peer] = size - 1 - peer;
    for (int later = 0; later < 2; later++) {
        memset(ranks, 0, sizeof ranks);
        CALL(later, MPI_Allgatherv_c, MPI_Iallgatherv_c, &rank, 1, MPI_INT, ranks, counts, places, MPI_INT, comm);
        for (int peer = 0; peer < size; peer++) CHECK(ranks[peer] == size - 1 - peer);
    }
#endif
    passed("large counts");
}

static void errors(void) {
    int value = 0;
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    CHECK(class_of(MPI_Bcast(&value, 1, MPI_INT, size, comm)) == MPI_ERR_ROOT);
    CHECK(class_of(MPI_Bcast(&value, -1, MPI_INT, 0, comm)) == MPI_ERR_COUNT);
    CHECK(class_of(MPI_Bcast(&value, 1, MPI_DATATYPE_NULL, 0, comm)) == MPI_ERR_TYPE);
    CHECK(MPI_Barrier(comm) == MPI_SUCCESS);
    passed("errors");
}

int main(void) {
    begin();
    CHECK(world_size <= RANKS_MAX);
    /* Reversed, so that its ranks are not the world's. */
    MPI_Comm_split(MPI_COMM_WORLD, 0, -world_rank, &comm);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);

    in_every_way(bcast, "bcast", spaced);
    in_every_way(gather, "gather", spaced);
    in_every_way(scatter, "scatter", spaced);
    in_every_way(allgather, "allgather", spaced);
    in_every_way(alltoall, "alltoall", spaced);
    in_every_way(alltoallw, "alltoallw", spaced);
    overlapping(spaced);
    neighbours();
    large_counts();
    errors();
    MPI_Type_free(&spaced);
    MPI_Comm_free(&comm);
    return MPI_Finalize();
}
