/* Derived datatypes. The oracle is the real MPI's own packing. */
#include "calls.h"

enum { INTS = 8192, ORIGIN = 16 };

static MPI_Datatype committed(MPI_Datatype type) {
    MPI_Type_commit(&type);
    return type;
}

static void fill(int *values, int owner) {
    for (int i = 0; i < INTS; i++) values[i] = 100000 * owner + i;
}

/* Sends with `type` and receives plain bytes, and the other way round. Frees `type`. */
static void agrees_with_packing(MPI_Datatype type, int count) {
    static int mine[INTS], theirs[INTS], expected[INTS], got[INTS];
    int bytes = 0, position = 0;
    type = committed(type);
    fill(mine, rank), fill(theirs, partner);
    MPI_Pack(theirs + ORIGIN, count, type, expected, sizeof expected, &bytes, WORLD);
    MPI_Status status;
    MPI_Sendrecv(mine + ORIGIN, count, type, partner, 0, got, sizeof got, MPI_PACKED, partner, 0, WORLD, &status);
    CHECK(count_of(&status, MPI_PACKED) == bytes && !memcmp(got, expected, bytes));

    fill(got, -1), fill(expected, -1);
    MPI_Unpack(theirs, bytes, &position, expected + ORIGIN, count, type, WORLD);
    MPI_Sendrecv(mine, bytes, MPI_PACKED, partner, 0, got + ORIGIN, count, type, partner, 0, WORLD, &status);
    CHECK(!memcmp(got, expected, sizeof got) && (!bytes || count_of(&status, type) == count));
    MPI_Type_free(&type);
}

static void shapes(void) {
    MPI_Datatype type, swapped;
    MPI_Type_vector(3, 2, 5, MPI_INT, &type), agrees_with_packing(type, 4);
    MPI_Type_vector(3, 1, -2, MPI_INT, &type), agrees_with_packing(type, 1);
    MPI_Type_contiguous(0, MPI_INT, &type), agrees_with_packing(type, 4);
    MPI_Type_contiguous(2000, MPI_INT, &type), agrees_with_packing(type, 2);
    MPI_Type_contiguous(5, MPI_DOUBLE_INT, &type), agrees_with_packing(type, 3);
    MPI_Type_indexed(1, (int[]){4}, (int[]){3}, MPI_INT, &type), agrees_with_packing(type, 3);
    MPI_Type_create_resized(MPI_INT, -4, 12, &type), agrees_with_packing(type, 5);
    MPI_Type_create_subarray(2, (int[]){8, 8}, (int[]){3, 4}, (int[]){2, 1}, MPI_ORDER_C, MPI_INT, &type);
    agrees_with_packing(type, 2);
    /* No gaps, yet not in order: by 256 bytes, and inside a large element. */
    MPI_Type_indexed(2, (int[]){64, 64}, (int[]){64, 0}, MPI_INT, &swapped);
    MPI_Type_contiguous(20, swapped, &type), agrees_with_packing(type, 2);
    agrees_with_packing(swapped, 3);
}

static void message_ends_inside_an_element(void) {
    int out[5] = {1, 2, 3, 4, 5}, in[10] = {0}, elements;
    MPI_Datatype type;
    MPI_Status status;
    MPI_Type_vector(3, 1, 2, MPI_INT, &type);
    MPI_Type_commit(&type);
    in[9] = 9;
    MPI_Sendrecv(out, 5, MPI_INT, partner, 1, in, 2, type, partner, 1, WORLD, &status);
    MPI_Get_elements(&status, type, &elements);
    CHECK(elements == 5 && count_of(&status, type) == MPI_UNDEFINED);
    CHECK(!memcmp(in, (int[]){1, 0, 2, 0, 3, 4, 0, 5, 0, 9}, sizeof in));
    MPI_Type_free(&type);
}

static void absolute_addresses(void) {
    static double far;
    int near = rank;
    far = rank + 0.5;
    MPI_Aint addresses[2];
    MPI_Get_address(&near, &addresses[0]);
    MPI_Get_address(&far, &addresses[1]);
    for (int fields = 1; fields <= 2; fields++) {
        MPI_Datatype type;
        MPI_Type_create_struct(fields, (int[]){1, 1}, addresses, (MPI_Datatype[]){MPI_INT, MPI_DOUBLE}, &type);
        MPI_Type_commit(&type);
        MPI_Sendrecv_replace(MPI_BOTTOM, 1, type, right, 2, left, 2, WORLD, IGNORE);
        MPI_Type_free(&type);
    }
    CHECK(near == (rank + 2) % SIZE && far == left + 0.5);
}

static void freed_while_in_use(void) {
    int out[2] = {7, 8}, in[4];
    MPI_Datatype type, successor;
    MPI_Request request;
    MPI_Type_vector(2, 1, 3, MPI_INT, &type);
    MPI_Type_commit(&type);
    MPI_Recv_init(in, 1, type, partner, 3, WORLD, &request);
    MPI_Type_free(&type);
    CHECK(type == MPI_DATATYPE_NULL);
    /* It would take the freed handle, if that were free. */
    MPI_Type_vector(2, 1, 2, MPI_INT, &successor);
    MPI_Type_commit(&successor);
    for (int round = 0; round < 2; round++) {
        memset(in, 0, sizeof in);
        MPI_Start(&request);
        MPI_Send(out, 2, MPI_INT, partner, 3, WORLD);
        MPI_Wait(&request, IGNORE);
        CHECK(!memcmp(in, (int[]){7, 0, 0, 8}, sizeof in));
    }
    MPI_Request_free(&request);
    agrees_with_packing(successor, 1);
}

static void many_at_once(void) {
    enum { TYPES = 200 };
    static int values[INTS];
    MPI_Datatype types[TYPES];
    fill(values, 0);
    for (int i = 0; i < TYPES; i++) {
        MPI_Type_vector(2, 1, i + 1, MPI_INT, &types[i]);
        MPI_Type_commit(&types[i]);
    }
    for (int step = 1; step <= 4; step *= 2) {
        for (int i = 0; i < TYPES; i += step) {
            int in[2];
            MPI_Sendrecv(values, 1, types[i], 0, 0, in, 2, MPI_INT, 0, 0, MPI_COMM_SELF, IGNORE);
            CHECK(in[1] == i + 1);
            if (step == 4 || i % (2 * step)) MPI_Type_free(&types[i]);
        }
    }
}

void datatypes(void) {
    shapes();
    message_ends_inside_an_element();
    absolute_addresses();
    freed_while_in_use();
    many_at_once();
}
