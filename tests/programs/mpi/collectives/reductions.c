/* Reductions: blocking or not, in place or not, by a sum and by an operator that does not commute. */
#include <stdint.h>

#include "check.h"

enum { RANKS_MAX = 16, COUNT_MAX = 4099, GAP = 77 };

/* The map x -> scale * x + shift. Its datatype leaves the first field out. */
struct map {
    uint32_t gap, scale, shift;
};

static MPI_Comm comm;
static MPI_Datatype map_type, type;
static MPI_Op composition, op;
static int rank, size, root, count;
static bool started, in_place;
static struct map mine[RANKS_MAX * (COUNT_MAX + 1)], result[RANKS_MAX * (COUNT_MAX + 1) + 1];
/* A sum takes a map as three numbers. */
static int units;

static void compose(void *left, void *right, int *length, MPI_Datatype *given) {
    int bytes, some_rank;
    MPI_Type_size(*given, &bytes);
    MPI_Comm_rank(MPI_COMM_WORLD, &some_rank);
    CHECK(bytes == 2 * sizeof(uint32_t) && some_rank == world_rank);
    const struct map *a = left;
    struct map *b = right;
    for (int i = 0; i < *length; i++) {
        b[i].shift += b[i].scale * a[i].shift;
        b[i].scale *= a[i].scale;
    }
}

static struct map operand(int from, int index) { return (struct map){GAP, 2 * (from + index) + 3, 7 * from + index}; }

/* Returns the buffer to send. */
static const void *prepare(int total, bool has_result) {
    bool here = in_place && has_result;
    for (int i = 0; i <= total; i++) result[i] = (struct map){GAP, 0, 0};
    for (int i = 0; i < total; i++) (here ? result : mine)[i] = operand(rank, i);
    return here ? MPI_IN_PLACE : mine;
}

/* The result is the elements from `first` on, of the first `ranks` ranks. */
static void verify(int first, int length, int ranks) {
    for (int i = 0; i < length; i++) {
        struct map all = operand(0, first + i);
        for (int from = 1; from < ranks; from++) {
            struct map next = operand(from, first + i);
            if (op == MPI_SUM) all = (struct map){all.gap + GAP, all.scale + next.scale, all.shift + next.shift};
            else all = (struct map){GAP, all.scale * next.scale, next.shift + next.scale * all.shift};
        }
        CHECK(memcmp(&all, &result[i], sizeof all) == 0);
        struct map sent = operand(rank, i);
        CHECK(in_place || memcmp(&sent, &mine[i], sizeof sent) == 0);
    }
    CHECK(in_place || result[length].scale == 0);
}

static void reduce(void) {
    /* MPICH 4.0 crashes on any other. */
    if (in_place && !under_layer()) root = 0;
    const void *sent = prepare(count, rank == root);
    CALL(started, MPI_Reduce, MPI_Ireduce, sent, rank == root ? result : NULL, units * count, type, op, root, comm);
    if (rank == root) verify(0, count, size);
}

static void allreduce(void) {
    const void *sent = prepare(count, true);
    CALL(started, MPI_Allreduce, MPI_Iallreduce, sent, result, units * count, type, op, comm);
    verify(0, count, size);
}

static void scan(void) {
    const void *sent = prepare(count, true);
    CALL(started, MPI_Scan, MPI_Iscan, sent, result, units * count, type, op, comm);
    verify(0, count, rank + 1);
}

static void exscan(void) {
    const void *sent = prepare(count, true);
    CALL(started, MPI_Exscan, MPI_Iexscan, sent, result, units * count, type, op, comm);
    if (rank > 0) verify(0, count, rank);
}

static void reduce_scatter_block(void) {
    const void *sent = prepare(size * count, true);
    CALL(started, MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, sent, result, units * count, type, op, comm);
    verify(rank * count, count, size);
}

static void reduce_scatter(void) {
    int counts[RANKS_MAX], total = 0, first = 0;
    for (int to = 0; to < size; to++) {
        if (to == rank) first = total;
        counts[to] = units * (to % 3 == 2 ? 0 : to % 3 ? count + 1 : count / 2);
        total += counts[to] / units;
    }
    const void *sent = prepare(total, true);
    CALL(started, MPI_Reduce_scatter, MPI_Ireduce_scatter, sent, result, counts, type, op, comm);
    verify(first, counts[rank] / units, size);
}

static void in_every_way(void (*reduction)(void), const char *name) {
    int counts[] = {0, 2, 300, reduction == allreduce ? size * COUNT_MAX + 1 : COUNT_MAX};
    for (int way = 0; way < 4 * 8; way++) {
        started = way & 1, in_place = way & 2, count = counts[way / 8], root = (way + way / 7) % size;
        op = way & 4 ? composition : MPI_SUM, type = way & 4 ? map_type : MPI_UINT32_T, units = way & 4 ? 1 : 3;
#ifdef MPICH
        /* Its own get these wrong for a datatype that begins with a gap. */
        if (op != MPI_SUM && (reduction == reduce_scatter || reduction == reduce_scatter_block) && !under_layer())
            continue;
#endif
        snprintf(context, sizeof context, "%s, way %d", name, way);
        reduction();
    }
    passed(name);
}

/* Sums whose rounding depends on their order. */
static void same_everywhere(void) {
    enum { LENGTH = 20000 };
    static double values[LENGTH], sums[LENGTH], first[LENGTH];
    for (int i = 0; i < LENGTH; i++) values[i] = (rank % 2 ? 1e9 : -1.0) / (rank + i + 3);
    for (int way = 0; way < 4; way++) {
        int length = way & 2 ? LENGTH : 50;
        CALL(way & 1, MPI_Allreduce, MPI_Iallreduce, values, sums, length, MPI_DOUBLE, MPI_SUM, comm);
        memcpy(first, sums, sizeof sums);
        MPI_Bcast(first, length, MPI_DOUBLE, 0, comm);
        CHECK(memcmp(first, sums, sizeof sums) == 0);
    }
    struct {
        double value;
        int rank;
    } best[2] = {{rank / 2, rank}, {-rank, rank}};
    MPI_Allreduce(MPI_IN_PLACE, best, 2, MPI_DOUBLE_INT, MPI_MAXLOC, comm);
    CHECK(best[0].rank == (size - 1) / 2 * 2 && best[1].rank == 0);
    passed("same everywhere");
}

static void freed_while_pending(void) {
    MPI_Request request;
    op = composition, in_place = false;
    MPI_Iallreduce(prepare(5, true), result, 5, map_type, composition, comm, &request);
    MPI_Op_free(&composition);
    MPI_Type_free(&map_type);
    CHECK(composition == MPI_OP_NULL);
    for (int done = false; !done;) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    verify(0, 5, size);
    passed("freed while pending");
}

static void errors(void) {
    double value = 1, sum;
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    CHECK(class_of(MPI_Allreduce(&value, &sum, 1, MPI_DOUBLE, MPI_BXOR, comm)) == MPI_ERR_OP);
    CHECK(class_of(MPI_Allreduce(&value, &sum, 1, MPI_DOUBLE, MPI_OP_NULL, comm)) == MPI_ERR_OP);
    CHECK(MPI_Allreduce(&value, &sum, 1, MPI_DOUBLE, MPI_SUM, comm) == MPI_SUCCESS && sum == size);
    passed("errors");
}

int main(void) {
    begin();
    CHECK(world_size <= RANKS_MAX);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -world_rank, &comm);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    MPI_Datatype fields;
    MPI_Type_create_indexed_block(1, 2, &(int){1}, MPI_UINT32_T, &fields);
    MPI_Type_create_resized(fields, 0, sizeof(struct map), &map_type);
    MPI_Type_commit(&map_type);
    MPI_Type_free(&fields);
    MPI_Op_create(compose, false, &composition);

    in_every_way(reduce, "reduce");
    in_every_way(allreduce, "allreduce");
    in_every_way(scan, "scan");
    in_every_way(exscan, "exscan");
    in_every_way(reduce_scatter_block, "reduce_scatter_block");
    in_every_way(reduce_scatter, "reduce_scatter");
    same_everywhere();
    freed_while_pending();
    errors();
    MPI_Comm_free(&comm);
    return MPI_Finalize();
}
