/* Says that a message has an element more than it has. */
#include <mpi.h>
#include <stdlib.h>

int main(void)
{
    double *sent = calloc(100, sizeof *sent), received[101];
    MPI_Init(NULL, NULL);
    MPI_Sendrecv(sent, 101, MPI_DOUBLE, 0, 0, received, 101, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return MPI_Finalize();
}
