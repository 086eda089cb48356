#include "calls.h"

static const int everyone[] = {0, 1, 2, 3};

static int compared(MPI_Comm first, MPI_Comm second) {
    int result;
    MPI_Comm_compare(first, second, &result);
    return result;
}

static void duplicates_keep_their_messages_apart(void) {
    MPI_Comm comms[4] = {WORLD};
    MPI_Request requests[2];
    MPI_Comm_dup(WORLD, &comms[1]);
    /* Members may begin duplicates of different communicators in different orders. */
    MPI_Comm_idup(comms[rank % 2], &comms[2 + rank % 2], &requests[0]);
    MPI_Comm_idup(comms[1 - rank % 2], &comms[3 - rank % 2], &requests[1]);
    MPI_Waitall(2, requests, (MPI_Status[2]){0});
    for (int i = 0; i < 4; i++) MPI_Send(&i, 1, MPI_INT, partner, 0, comms[i]);
    for (int i = 3, in; i >= 0; i--) {
        MPI_Recv(&in, 1, MPI_INT, partner, MPI_ANY_TAG, comms[i], IGNORE);
        CHECK(in == i && compared(comms[i], WORLD) == (i ? MPI_CONGRUENT : MPI_IDENT));
        if (i) check_members(&comms[i], SIZE, everyone);
    }
    MPI_Comm_dup_with_info(MPI_COMM_SELF, MPI_INFO_NULL, &comms[0]);
    check_members(&comms[0], 1, &rank);
}

static void splits(void) {
    MPI_Comm comm, half;
    MPI_Comm_split(WORLD, 7, -rank, &comm);
    CHECK(compared(comm, WORLD) == MPI_SIMILAR);
    MPI_Comm_split(comm, rank % 2, 0, &half);
    CHECK(compared(half, WORLD) == MPI_UNEQUAL);
    check_members(&half, 2, (int[]){2 + rank % 2, rank % 2});
    check_members(&comm, SIZE, (int[]){3, 2, 1, 0});
    MPI_Comm_split(WORLD, rank ? 0 : MPI_UNDEFINED, 0, &comm);
    if (rank) check_members(&comm, 3, everyone + 1);
    CHECK(comm == MPI_COMM_NULL);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &comm);
    check_members(&comm, SIZE, everyone);
}

static void from_groups(void) {
    MPI_Group world, group;
    MPI_Comm comm;
    int pair[] = {rank | 1, rank & ~1}, three[] = {2, 3, 0};
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 2, pair, &group);
    MPI_Comm_create(WORLD, group, &comm);
    MPI_Group_free(&group);
    check_members(&comm, 2, pair);

    MPI_Group_incl(world, 3, three, &group);
    MPI_Comm_create(WORLD, group, &comm);
    CHECK((comm == MPI_COMM_NULL) == (rank == 1));
    if (rank != 1) {
        check_members(&comm, 3, three);
        MPI_Comm_create_group(WORLD, group, 5, &comm);
        check_members(&comm, 3, three);
    }
    MPI_Group_free(&group);
    MPI_Group_free(&world);
}

static void freed_under_a_receive(void) {
    MPI_Comm comm;
    MPI_Request request;
    MPI_Status status;
    int in;
    MPI_Comm_split(WORLD, 0, -rank, &comm);
    MPI_Irecv(&in, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, &request);
    MPI_Send(&rank, 1, MPI_INT, SIZE - 1 - partner, 0, comm);
    MPI_Comm_free(&comm);
    MPI_Wait(&request, &status);
    CHECK(in == partner && status.MPI_SOURCE == SIZE - 1 - partner);
}

static void names(void) {
    char name[MPI_MAX_OBJECT_NAME];
    int length;
    MPI_Comm comm;
    MPI_Comm_get_name(WORLD, name, &length);
    CHECK(!strcmp(name, "MPI_COMM_WORLD"));
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_name(comm, "mine");
    comm = MPI_Comm_f2c(MPI_Comm_c2f(comm));
    MPI_Comm_get_name(comm, name, &length);
    CHECK(!strcmp(name, "mine"));
    check_members(&comm, SIZE, everyone);
    MPI_Comm_get_parent(&comm);
    CHECK(comm == MPI_COMM_NULL);
}

/* More than MPICH has at once, so a stand-in that leaked would show. */
static void freeing_gives_everything_back(void) {
    for (int i = 0; layered && i < 3000; i++) {
        MPI_Comm comm;
        MPI_Request request;
        MPI_Comm_split(MPI_COMM_SELF, 0, 0, &comm);
        MPI_Isend(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, comm, &request);
        MPI_Comm_free(&comm);
        MPI_Wait(&request, IGNORE);
    }
}

void communicators(void) {
    duplicates_keep_their_messages_apart();
    splits();
    from_groups();
    freed_under_a_receive();
    names();
    freeing_gives_everything_back();
}
