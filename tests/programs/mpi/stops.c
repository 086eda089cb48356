/* stops WAY: rank 1 of two does something that must end the job, while rank 0 waits. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static void *receive_for_ever(void *unused) {
    MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return unused;
}

int main(int argc, char **argv) {
    int rank, provided, values[2] = {0};
    const char *way = argv[1];
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 1) {
        MPI_Win window;
        pthread_t thread;
        if (!strcmp(way, "abort")) MPI_Abort(MPI_COMM_WORLD, 7);
        if (!strcmp(way, "rank")) MPI_Send(values, 1, MPI_INT, 5, 0, MPI_COMM_WORLD);
        if (!strcmp(way, "truncation"))
            MPI_Sendrecv(values, 2, MPI_INT, 1, 0, &provided, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (!strcmp(way, "window")) MPI_Win_create(values, sizeof values, 1, MPI_INFO_NULL, MPI_COMM_SELF, &window);
        if (!strcmp(way, "threads")) {
            pthread_create(&thread, NULL, receive_for_ever, NULL);
            receive_for_ever(NULL);
        }
        printf("went on\n");
    }
    MPI_Finalize();
    return 0;
}
