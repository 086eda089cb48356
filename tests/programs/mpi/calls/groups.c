#include "calls.h"

static MPI_Group world;

/* Frees `group`. */
static void check_group(MPI_Group group, int size, const int *world_ranks) {
    int found, me, expected = MPI_UNDEFINED, translated[SIZE];
    group = MPI_Group_f2c(MPI_Group_c2f(group));
    MPI_Group_size(group, &found);
    MPI_Group_rank(group, &me);
    CHECK(found == size);
    MPI_Group_translate_ranks(group, size, (int[]){0, 1, 2, 3}, world, translated);
    for (int i = 0; i < size; i++) {
        CHECK(translated[i] == world_ranks[i]);
        if (world_ranks[i] == rank) expected = i;
    }
    CHECK(me == expected);
    MPI_Group_free(&group);
    CHECK(group == MPI_GROUP_NULL);
}

static int compared(MPI_Group first, MPI_Group second) {
    int result;
    MPI_Group_compare(first, second, &result);
    return result;
}

void groups(void) {
    MPI_Group some, others, made;
    int translated[3];
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 3, (int[]){3, 0, 2}, &some);
    MPI_Group_excl(world, 2, (int[]){3, 0}, &others);
    MPI_Group_translate_ranks(world, 3, (int[]){1, 2, MPI_PROC_NULL}, some, translated);
    CHECK(translated[0] == MPI_UNDEFINED && translated[1] == 2 && translated[2] == MPI_PROC_NULL);

    MPI_Group_union(some, others, &made);
    CHECK(compared(made, world) == MPI_SIMILAR && compared(some, world) == MPI_UNEQUAL);
    check_group(made, 4, (int[]){3, 0, 2, 1});
    MPI_Group_intersection(some, others, &made), check_group(made, 1, (int[]){2});
    MPI_Group_difference(some, others, &made), check_group(made, 2, (int[]){3, 0});
    MPI_Group_range_incl(world, 2, (int[][3]){{3, 0, -2}, {0, 0, 1}}, &made), check_group(made, 3, (int[]){3, 1, 0});
    MPI_Group_range_excl(some, 1, (int[][3]){{0, 2, 2}}, &made), check_group(made, 1, (int[]){0});
    MPI_Group_difference(some, world, &made);
    CHECK(compared(made, MPI_GROUP_EMPTY) == MPI_IDENT);
    check_group(made, 0, NULL);
    check_group(some, 3, (int[]){3, 0, 2});
    check_group(others, 2, (int[]){1, 2});
    MPI_Comm_group(MPI_COMM_SELF, &made), check_group(made, 1, &rank);
    MPI_Group_free(&world);
}
