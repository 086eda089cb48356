/* Every rank puts its share of a table, and reads all of it. */
#include "check.h"

#include <millpond_mpi.h>

enum { EACH = 500 };

int main(int argc, char **argv)
{
    millpond_store *store;
    millpond_table *t;
    millpond_scan *scan;
    millpond_record *r;
    int rank, size;
    int32_t keys[EACH], owners[EACH], seen, key, owner;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int i = 0; i < EACH; i++)
        keys[i] = i * size + rank, owners[i] = rank;

    OK(millpond_open_mpi("out", MPI_COMM_WORLD, NULL, &store));
    OK(millpond_table_open(store, "t", "key=int32", &t));
    OK(millpond_table_put_many(t, EACH, "int32", keys, owners, sizeof *owners, NULL, 0, NULL));
    MPI_Barrier(MPI_COMM_WORLD);
    OK(millpond_table_scan(t, NULL, NULL, NULL, NULL, NULL, &scan));
    for (seen = 0; !millpond_scan_next(scan, &r) && r; seen++) {
        OK(millpond_record_key(r, "int32", &key));
        OK(millpond_record_value(r, &owner, sizeof owner, NULL));
        OK(millpond_record_close(r));
        CHECK(key == seen && owner == seen % size);
    }
    CHECK(seen == EACH * size);
    printf("%d\n", (int)seen);
    OK(millpond_scan_close(scan));
    OK(millpond_table_close(t));
    OK(millpond_close(store));
    return MPI_Finalize();
}
