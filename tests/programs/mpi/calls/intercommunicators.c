/* Rank 2 on one side, and 3, 1 and 0 on the other. */
#include "calls.h"

/* Checks that `comm` joins the lone rank to these others. */
static void check_sides(MPI_Comm comm, int size, const int *others) {
    int inter, remote, in;
    MPI_Status status;
    MPI_Comm_test_inter(comm, &inter);
    MPI_Comm_remote_size(comm, &remote);
    CHECK(inter && remote == (rank == 2 ? size : 1));
    for (int i = 0; i < remote; i++) MPI_Send(&rank, 1, MPI_INT, i, 0, comm);
    for (int i = 0; i < remote; i++) {
        MPI_Recv(&in, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, &status);
        CHECK(in == (rank == 2 ? others[status.MPI_SOURCE] : 2));
    }
}

void intercommunicators(void) {
    MPI_Comm side, inter, made;
    MPI_Group group;
    int size, result, three[] = {3, 1, 0};
    MPI_Comm_split(WORLD, rank == 2, -rank, &side);
    MPI_Intercomm_create(side, rank == 2 ? 0 : 1, WORLD, rank == 2 ? 1 : 2, 11, &inter);
    check_sides(inter, 3, three);
    MPI_Comm_remote_group(inter, &group);
    MPI_Group_size(group, &size);
    CHECK(size == (rank == 2 ? 3 : 1));
    MPI_Group_free(&group);

    MPI_Comm_dup(inter, &made);
    MPI_Comm_compare(inter, made, &result);
    CHECK(result == MPI_CONGRUENT);
    check_sides(made, 3, three);
    MPI_Comm_free(&made);

    MPI_Comm_split(inter, rank == 1, rank, &made);
    CHECK((made == MPI_COMM_NULL) == (rank == 1));
    if (rank != 1) {
        check_sides(made, 2, (int[]){0, 3});
        MPI_Comm_free(&made);
    }

    MPI_Intercomm_merge(inter, rank == 2, &made);
    check_members(&made, SIZE, (int[]){3, 1, 0, 2});
    MPI_Intercomm_merge(inter, rank != 2, &made);
    check_members(&made, SIZE, (int[]){2, 3, 1, 0});
    MPI_Comm_free(&inter);
    MPI_Comm_free(&side);
}
