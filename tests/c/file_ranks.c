/* Every rank writes a file of its own, and every third number of one that all share. */
#include "check.h"

#include <millpond_mpi.h>

int main(int argc, char **argv)
{
    millpond_store *store;
    millpond_transaction *tx;
    millpond_file *f;
    int rank, size;
    char name[32];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    OK(millpond_open_mpi("out", MPI_COMM_WORLD, NULL, &store));

    sprintf(name, "rank.%d", rank);
    OK(millpond_file_open(store, name, "w", NULL, &f));
    OK(millpond_file_pwrite(f, name, strlen(name), 0));
    OK(millpond_file_close(f));

    OK(millpond_transaction_begin(store, "restart", NULL, &tx));
    OK(millpond_transaction_file(tx, "shared", &f));
    for (int64_t number = rank; number < 3000; number += size)
        OK(millpond_file_pwrite(f, &number, sizeof number, number * sizeof number));
    OK(millpond_transaction_commit(tx));
    OK(millpond_transaction_wait(tx, MILLPOND_COMMITTED, MILLPOND_NO_TIMEOUT));
    OK(millpond_file_close(f));
    OK(millpond_transaction_close(tx));
    OK(millpond_close(store));
    return MPI_Finalize();
}
