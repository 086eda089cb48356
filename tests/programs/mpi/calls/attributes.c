/* Attributes, used as libraries use them: to hang a private communicator on the caller's. */
#include "calls.h"

static MPI_Comm expected_owner;
static int copies, deletions;

static int copy_private(MPI_Comm owner, int key, void *state, void *value, void *copied, int *keep) {
    (void)key, (void)state;
    CHECK(owner == expected_owner);
    MPI_Comm *private = malloc(sizeof *private);
    MPI_Comm_dup(*(MPI_Comm *)value, private);
    *(MPI_Comm **)copied = private;
    *keep = true;
    copies++;
    return MPI_SUCCESS;
}

static int delete_private(MPI_Comm owner, int key, void *value, void *name) {
    (void)key;
    int size;
    MPI_Comm_size(owner, &size);
    CHECK(name ? owner == MPI_COMM_SELF : owner == expected_owner && size == SIZE);
    check_members(value, SIZE, (int[]){0, 1, 2, 3});
    free(value);
    deletions++;
    if (name && !rank) printf("%s\n", (const char *)name);
    return MPI_SUCCESS;
}

static int hang_private(MPI_Comm owner, const char *name) {
    int key;
    MPI_Comm *private = malloc(sizeof *private);
    MPI_Comm_dup(WORLD, private);
    MPI_Comm_create_keyval(copy_private, delete_private, &key, (void *)name);
    MPI_Comm_set_attr(owner, key, private);
    return key;
}

static void callbacks(void) {
    MPI_Comm comm, copy, part;
    void *value;
    int found;
    MPI_Comm_dup(WORLD, &comm);
    int key = hang_private(comm, NULL);
    expected_owner = comm;
    MPI_Comm_dup(comm, &copy);
    MPI_Comm_split(comm, 0, 0, &part);
    MPI_Comm_get_attr(copy, key, &value, &found);
    CHECK(found && copies == 1);
    MPI_Comm_get_attr(part, key, &value, &found);
    CHECK(!found);
    MPI_Comm_delete_attr(comm, key);
    expected_owner = copy;
    MPI_Comm_free(&copy);
    MPI_Comm_free(&part);
    MPI_Comm_free(&comm);
    MPI_Comm_free_keyval(&key);
    CHECK(deletions == 2);
}

static void predefined(void) {
    int *value, found, in;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &value, &found);
    CHECK(found && *value >= 32767);
    MPI_Sendrecv(&rank, 1, MPI_INT, right, *value, &in, 1, MPI_INT, left, *value, WORLD, IGNORE);
    CHECK(in == left);
    MPI_Comm_get_attr(WORLD, MPI_WTIME_IS_GLOBAL, &value, &found);
    CHECK(!found || !*value);
    MPI_Comm_get_attr(WORLD, MPI_UNIVERSE_SIZE, &value, &found);
    CHECK(!layered || !found);
}

void attributes(void) {
    callbacks();
    predefined();
    int first = hang_private(MPI_COMM_SELF, "set first"), last = hang_private(MPI_COMM_SELF, "set last");
    MPI_Comm_free_keyval(&first);
    MPI_Comm_free_keyval(&last);
}
