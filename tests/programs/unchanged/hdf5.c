/* Parallel HDF5: `write` has each rank write columns of two datasets, and `read` has each check rows. */
#include <hdf5.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SIDE = 600 };
static double block[SIDE * SIDE];

static hid_t ok(hid_t result)
{
    if (result < 0)
        MPI_Abort(MPI_COMM_WORLD, 1);
    return result;
}

int main(int argc, char **argv)
{
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int writing = strcmp(argv[1], "write") == 0;
    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    ok(H5Pset_fapl_mpio(access, MPI_COMM_WORLD, MPI_INFO_NULL));
    hid_t file = ok(writing ? H5Fcreate("fields.h5", H5F_ACC_TRUNC, H5P_DEFAULT, access)
                            : H5Fopen("fields.h5", H5F_ACC_RDONLY, access));
    hsize_t shape[] = {SIDE, SIDE}, count[] = {SIDE, SIDE}, start[] = {0, 0}, chunk[] = {128, 96};
    count[writing] = SIDE / size;
    start[writing] = rank * count[writing];
    hid_t whole = H5Screate_simple(2, shape, NULL), mine = H5Screate_simple(2, count, NULL);
    ok(H5Sselect_hyperslab(whole, H5S_SELECT_SET, start, NULL, count, NULL));

    for (int collective = 0; collective < 2; collective++) {
        const char *name = collective ? "chunked" : "contiguous";
        hid_t creation = H5Pcreate(H5P_DATASET_CREATE), transfer = H5Pcreate(H5P_DATASET_XFER);
        ok(H5Pset_obj_track_times(creation, 0));
        if (collective)
            ok(H5Pset_chunk(creation, 2, chunk));
        ok(H5Pset_dxpl_mpio(transfer, collective ? H5FD_MPIO_COLLECTIVE : H5FD_MPIO_INDEPENDENT));
        hid_t set = ok(writing ? H5Dcreate(file, name, H5T_NATIVE_DOUBLE, whole, H5P_DEFAULT, creation, H5P_DEFAULT)
                               : H5Dopen(file, name, H5P_DEFAULT));
        if (!writing)
            ok(H5Dread(set, H5T_NATIVE_DOUBLE, mine, whole, transfer, block));
        for (hsize_t at = 0; at < count[0] * count[1]; at++) {
            double value = (start[0] + at / count[1]) * SIDE + start[1] + at % count[1] + collective / 2.0;
            if (!writing && block[at] != value)
                ok(-1);
            block[at] = value;
        }
        if (writing)
            ok(H5Dwrite(set, H5T_NATIVE_DOUBLE, mine, whole, transfer, block));
        else if (rank == 0)
            printf("%s is right\n", name);
        ok(H5Dclose(set));
    }
    ok(H5Fclose(file));
    MPI_Finalize();
}
