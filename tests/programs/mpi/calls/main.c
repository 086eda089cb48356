/* calls [layered [dying]]: checks point-to-point calls, and those on groups and communicators. */
#include "calls.h"

#include <signal.h>

int rank, partner, left, right;
bool layered;

static const struct {
    const char *name;
    void (*run)(void);
} chapters[] = {
    {"messages", messages},
    {"requests", requests},
    {"probes", probes},
    {"datatypes", datatypes},
    {"groups", groups},
    {"communicators", communicators},
    {"intercommunicators", intercommunicators},
    {"topologies", topologies},
    {"attributes", attributes},
    {"errors", errors},
};

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "rank %d: %s:%d: not %s\n", rank, file, line, condition);
    MPI_Abort(WORLD, 9);
}

int count_of(const MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

void check_members(MPI_Comm *comm, int size, const int *world_ranks) {
    int my_size, me, heard;
    MPI_Status status;
    MPI_Comm_size(*comm, &my_size);
    MPI_Comm_rank(*comm, &me);
    CHECK(my_size == size && world_ranks[me] == rank);
    MPI_Sendrecv(&rank, 1, MPI_INT, (me + 1) % size, 0, &heard, 1, MPI_INT, MPI_ANY_SOURCE, 0, *comm, &status);
    CHECK(status.MPI_SOURCE == (me + size - 1) % size && heard == world_ranks[status.MPI_SOURCE]);
    MPI_Comm_free(comm);
    CHECK(*comm == MPI_COMM_NULL);
}

/* Each rank dies once, after a chapter of its own, and so replays all before it. */
static void die_once(size_t chapter) {
    static const size_t last_chapter[SIZE] = {9, 1, 5, 8};
    if (chapter == last_chapter[rank] && atoi(getenv("MILLPOND_REPLAY_LIFE")) == 1) raise(SIGKILL);
}

int main(int argc, char **argv) {
    int provided, level, flag, size;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    layered = argc > 1;
    MPI_Query_thread(&level);
    MPI_Is_thread_main(&flag);
    CHECK(level == provided && flag && (!layered || level == MPI_THREAD_SERIALIZED));
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(size == SIZE);
    partner = rank ^ 1, left = (rank + SIZE - 1) % SIZE, right = (rank + 1) % SIZE;

    for (size_t i = 0; i < sizeof chapters / sizeof *chapters; i++) {
        chapters[i].run();
        if (argc > 2) die_once(i);
        MPI_Barrier(WORLD);
        if (!rank) printf("%s\n", chapters[i].name);
    }
    MPI_Finalize();
    MPI_Finalized(&flag);
    CHECK(flag);
    if (!rank) printf("finalized\n");
    return 0;
}
