/* HDF5 at its fastest on one node: a file for each rank, one contiguous dataset, and no fill values. */
#include <hdf5.h>

#include "ranks.h"

#define H5(call) REQUIRE((call) >= 0, "HDF5 failed")

static void save(const double *array, int step)
{
    hsize_t count = ELEMENTS;
    hid_t access = H5Pcreate(H5P_FILE_ACCESS), create = H5Pcreate(H5P_DATASET_CREATE), file, set;
    hid_t space = H5Screate_simple(1, &count, NULL);
    H5(H5Pset_alignment(access, 4096, 4096));
    H5(H5Pset_fill_time(create, H5D_FILL_TIME_NEVER));
    H5(file = H5Fcreate(file_of(step), H5F_ACC_EXCL, H5P_DEFAULT, access));
    H5(set = H5Dcreate2(file, "a", H5T_NATIVE_DOUBLE, space, H5P_DEFAULT, create, H5P_DEFAULT));
    H5(H5Dwrite(set, H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, array));
    H5(H5Dclose(set));
    H5(H5Fclose(file));
    H5Sclose(space);
    H5Pclose(create);
    H5Pclose(access);
}

static void check(double *array, int step)
{
    hid_t file, set;
    H5(file = H5Fopen(file_of(step), H5F_ACC_RDONLY, H5P_DEFAULT));
    H5(set = H5Dopen2(file, "a", H5P_DEFAULT));
    H5(H5Dread(set, H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, array));
    H5Dclose(set);
    H5Fclose(file);
    verify(array, ELEMENTS, step);
    SYSTEM(unlink(file_of(step)) == 0);
}

int main(int argc, char **argv)
{
    begin(argc, argv);
    run_peer(save, check);
}
