/* MPI-IO. Each part damages a later one if a replay repeats its changes, or fails if its reads are not logged. */
#include "check.h"

#define WORLD MPI_COMM_WORLD
#define OK(call) CHECK((call) == MPI_SUCCESS)
#define IGNORE MPI_STATUS_IGNORE

static MPI_File open_file(const char *name, int mode) {
    MPI_File file;
    OK(MPI_File_open(WORLD, name, mode, MPI_INFO_NULL, &file));
    return file;
}

static MPI_Offset size_of(MPI_File file) {
    MPI_Offset size;
    OK(MPI_File_get_size(file, &size));
    return size;
}

static MPI_Offset position_of(MPI_File file) {
    MPI_Offset position;
    OK(MPI_File_get_position(file, &position));
    return position;
}

static int ints_in(const MPI_Status *status) {
    int count;
    MPI_Get_count(status, MPI_INT, &count);
    return count;
}

static void settle(MPI_File file) {
    OK(MPI_File_sync(file));
    MPI_Barrier(WORLD);
    OK(MPI_File_sync(file));
}

/* As LAMMPS writes and reads a restart file. A piece is longer than one logged answer. */
static void offsets(void) {
    enum { EACH = 300000 };
    static int piece[EACH];
    MPI_Status status;
    int next = (world_rank + 1) % world_size;
    for (int round = 0; round < 2; round++) {
        MPI_File file = open_file("kept", MPI_MODE_WRONLY | MPI_MODE_CREATE | (round ? 0 : MPI_MODE_EXCL));
        OK(MPI_File_set_size(file, 0));
        OK(MPI_File_set_size(file, world_size * sizeof piece));
        for (int i = 0; i < EACH; i++) piece[i] = round + world_rank * EACH + i;
        OK(MPI_File_write_at_all(file, world_rank * sizeof piece, piece, EACH, MPI_INT, &status));
        CHECK(ints_in(&status) == EACH);
        OK(MPI_File_close(&file));
        CHECK(file == MPI_FILE_NULL);
        MPI_Barrier(WORLD);

        file = open_file("kept", MPI_MODE_RDONLY);
        CHECK(size_of(file) == (MPI_Offset)(world_size * sizeof piece));
        OK(MPI_File_read_at_all(file, next * sizeof piece, piece, EACH, MPI_INT, &status));
        for (int i = 0; i < EACH; i++) CHECK(piece[i] == round + next * EACH + i);
        OK(MPI_File_read_at(file, size_of(file) - 2 * sizeof(int), piece, 5, MPI_INT, &status));
        CHECK(ints_in(&status) == 2);
        OK(MPI_File_close(&file));
    }
    passed("offsets");
}

static void pointers(void) {
    MPI_File file = open_file("pointers", MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_DELETE_ON_CLOSE);
    MPI_Datatype column, tile;
    MPI_Type_create_indexed_block(1, 1, &world_rank, MPI_INT, &column);
    MPI_Type_create_resized(column, 0, world_size * sizeof(int), &tile);
    MPI_Type_commit(&tile);
    OK(MPI_File_set_view(file, 8, MPI_INT, tile, "native", MPI_INFO_NULL));
    MPI_Type_free(&column);
    MPI_Type_free(&tile);

    int values[8], got[8] = {0};
    MPI_Request request;
    MPI_Status status;
    for (int i = 0; i < 8; i++) values[i] = i * world_size + world_rank;
    OK(MPI_File_write(file, values, 2, MPI_INT, IGNORE));
    OK(MPI_File_write_all(file, values + 2, 2, MPI_INT, IGNORE));
    may_die("open file");
    OK(MPI_File_iwrite(file, values + 4, 2, MPI_INT, &request));
    OK(MPI_Wait(&request, IGNORE));
    OK(MPI_File_write_all_begin(file, values + 6, 2, MPI_INT));
    OK(MPI_File_write_all_end(file, values + 6, IGNORE));
    CHECK(position_of(file) == 8);
    settle(file);

    MPI_Offset offset;
    OK(MPI_File_get_byte_offset(file, 3, &offset));
    CHECK(offset == 8 + 4 * values[3]);
    OK(MPI_File_seek(file, -5, MPI_SEEK_CUR));
    OK(MPI_File_iread(file, got, 2, MPI_INT, &request));
    OK(MPI_Wait(&request, &status));
    CHECK(ints_in(&status) == 2 && got[0] == values[3] && got[1] == values[4] && position_of(file) == 5);

    OK(MPI_File_set_view(file, 8, MPI_INT, MPI_INT, "native", MPI_INFO_NULL));
    OK(MPI_File_seek(file, -8, MPI_SEEK_END));
    MPI_Type_vector(4, 1, 2, MPI_INT, &column);
    MPI_Type_commit(&column);
    OK(MPI_File_read_all(file, got, 1, column, IGNORE));
    for (int i = 0; i < 4; i++) CHECK(got[2 * i] == 8 * world_size - 8 + i);
    MPI_Type_free(&column);
    OK(MPI_File_close(&file));
    passed("pointers");
}

enum { CELLS = 120 };

/* Packing with a datatype picks the same cells that a view of it shows. */
static void check_view(MPI_File file, const int *cells, MPI_Datatype type) {
    int expected[2 * CELLS], got[2 * CELLS], bytes = 0;
    MPI_Type_commit(&type);
    MPI_Pack(cells + 1, 2, type, expected, sizeof expected, &bytes, WORLD);
    OK(MPI_File_set_view(file, sizeof(int), MPI_INT, type, "native", MPI_INFO_NULL));
    OK(MPI_File_read(file, got, bytes / sizeof(int), MPI_INT, IGNORE));
    CHECK(memcmp(got, expected, bytes) == 0);
    MPI_Type_free(&type);
    snprintf(context + strlen(context), 2, "+");
}

static void views(void) {
    int cells[2 * CELLS + 1];
    for (int i = 0; i <= 2 * CELLS; i++) cells[i] = i;
    MPI_File file = open_file("views", MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_DELETE_ON_CLOSE);
    if (world_rank == 0) OK(MPI_File_write(file, cells, 2 * CELLS + 1, MPI_INT, IGNORE));
    settle(file);

    MPI_Datatype type, pair;
    /* ROMIO misreads an empty block. */
    int lengths[] = {2, under_layer() ? 0 : 1, 3}, places[] = {0, 4, 5};
    int sizes[] = {4, 5, 6}, part[] = {2, 3, 2}, starts[] = {1, 2, 3};
    int ways[] = {MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_NONE, MPI_DISTRIBUTE_CYCLIC}, grid[] = {2, 1, 2};
    int blocks[] = {MPI_DISTRIBUTE_DFLT_DARG, MPI_DISTRIBUTE_DFLT_DARG, 2};
    MPI_Aint addresses[] = {0, 40, 80};
    MPI_Type_vector(2, 1, 2, MPI_INT, &pair);
#define VIEW(constructor, ...) (constructor(__VA_ARGS__, &type), check_view(file, cells, type))
    VIEW(MPI_Type_contiguous, 3, pair);
    VIEW(MPI_Type_vector, 3, 2, 4, pair);
    VIEW(MPI_Type_create_hvector, 3, 2, 28, MPI_INT);
    VIEW(MPI_Type_indexed, 3, lengths, places, pair);
    VIEW(MPI_Type_create_hindexed, 3, lengths, addresses, pair);
    VIEW(MPI_Type_create_hindexed_block, 3, 2, addresses, MPI_INT);
    VIEW(MPI_Type_create_struct, 3, lengths, addresses, (MPI_Datatype[]){pair, MPI_INT, MPI_INT});
    VIEW(MPI_Type_dup, pair);
    for (int fortran = 0; fortran < 2; fortran++) {
        int order = fortran ? MPI_ORDER_FORTRAN : MPI_ORDER_C;
        VIEW(MPI_Type_create_subarray, 3, sizes, part, starts, order, MPI_INT);
        VIEW(MPI_Type_create_darray, 4, (world_rank + 1) % 4, 3, sizes, ways, blocks, grid, order, MPI_INT);
    }
/* MPICH's own MPI-IO does not take these apart. */
#if MPI_VERSION >= 4
    if (under_layer()) {
        MPI_Count wide[] = {4, 5, 6}, wide_part[] = {2, 3, 2}, wide_starts[] = {1, 2, 3};
        VIEW(MPI_Type_vector_c, 3, 2, 4, pair);
        VIEW(MPI_Type_create_subarray_c, 3, wide, wide_part, wide_starts, MPI_ORDER_C, MPI_INT);
        VIEW(MPI_Type_create_darray_c, 4, 1, 3, wide, ways, blocks, grid, MPI_ORDER_C, MPI_INT);
    }
#endif
    MPI_Type_free(&pair);
    OK(MPI_File_close(&file));
    passed("views");
}

static void ordered(void) {
    int values[2] = {world_rank, world_rank}, count = 1 + world_rank % 2, total = world_size + world_size / 2;
    MPI_File file = open_file("ordered", MPI_MODE_RDWR | MPI_MODE_CREATE);
    OK(MPI_File_write_ordered(file, values, count, MPI_INT, IGNORE));
    OK(MPI_File_close(&file));
    MPI_Barrier(WORLD);
    file = open_file("ordered", MPI_MODE_RDWR | MPI_MODE_APPEND);
    CHECK(position_of(file) == 4 * total);
    OK(MPI_File_seek_shared(file, 0, MPI_SEEK_SET));
    values[0] = values[1] = -1;
    OK(MPI_File_read_ordered(file, values, count, MPI_INT, IGNORE));
    CHECK(values[0] == world_rank && values[count - 1] == world_rank);
    OK(MPI_File_close(&file));
    MPI_Barrier(WORLD);
    if (world_rank == 0) OK(MPI_File_delete("ordered", MPI_INFO_NULL));
    MPI_Barrier(WORLD);
    passed("ordered");
}

static void errors(void) {
    MPI_File file;
    int exclusive = MPI_MODE_WRONLY | MPI_MODE_CREATE | MPI_MODE_EXCL, mode, members;
    CHECK(class_of(MPI_File_open(WORLD, "ordered", MPI_MODE_RDONLY, MPI_INFO_NULL, &file)) == MPI_ERR_NO_SUCH_FILE);
    int code = MPI_File_open(WORLD, "kept", exclusive, MPI_INFO_NULL, &file);
    /* MPICH 5 gives the other ranks a code that means nothing there. */
    CHECK(world_rank == 0 || under_layer() ? class_of(code) == MPI_ERR_FILE_EXISTS : code != MPI_SUCCESS);
    CHECK(class_of(MPI_File_open(WORLD, "kept", MPI_MODE_CREATE, MPI_INFO_NULL, &file)) == MPI_ERR_AMODE);
    CHECK(MPI_File_delete("ordered", MPI_INFO_NULL) != MPI_SUCCESS);

    file = open_file("kept", MPI_MODE_RDONLY);
    CHECK(MPI_File_write(file, &exclusive, 1, MPI_INT, IGNORE) != MPI_SUCCESS);
    MPI_Group group;
    MPI_Errhandler handler;
    OK(MPI_File_get_amode(file, &mode));
    OK(MPI_File_get_group(file, &group));
    OK(MPI_File_get_errhandler(file, &handler));
    MPI_Group_size(group, &members);
    CHECK(mode == MPI_MODE_RDONLY && members == world_size && handler == MPI_ERRORS_RETURN);
    CHECK(MPI_File_f2c(MPI_File_c2f(file)) == file);
    MPI_Group_free(&group);
    MPI_Errhandler_free(&handler);
    OK(MPI_File_close(&file));
    passed("errors");
}

int main(void) {
    begin();
    offsets();
    pointers();
    views();
    ordered();
    errors();
    return MPI_Finalize();
}
