/* Makes the call that the argument names, which must end the job. */
#include "check.h"

int main(int count, char **words) {
    begin();
    int values[2] = {0};
    MPI_File file;
    const char *call = words[count - 1];
    if (strcmp(call, "MPI_Bcast") == 0) MPI_Bcast(values, world_rank == 0 ? 2 : 1, MPI_INT, 0, MPI_COMM_WORLD);
    if (strcmp(call, "MPI_File_open") == 0) {
        MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
        MPI_File_open(MPI_COMM_WORLD, "absent", MPI_MODE_RDONLY, MPI_INFO_NULL, &file);
    }
    if (strcmp(call, "MPI_File_write_shared") == 0) {
        MPI_File_open(MPI_COMM_WORLD, "shared", MPI_MODE_WRONLY | MPI_MODE_CREATE, MPI_INFO_NULL, &file);
        MPI_File_write_shared(file, values, 1, MPI_INT, MPI_STATUS_IGNORE);
    }
    return MPI_Finalize();
}
