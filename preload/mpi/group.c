#include "group.h"

#include <stdlib.h>
#include <string.h>

static struct table groups = TABLE_EMPTY;
static const struct group empty = {.size = 0, .rank = MPI_UNDEFINED};

int *ranks_copy(const int *ranks, int size) { return memcpy(ranks_allocate(size), ranks, (size_t)size * sizeof(int)); }

int ranks_place(const int *ranks, int size, int world_rank) {
    for (int i = 0; i < size; i++)
        if (ranks[i] == world_rank) return i;
    return MPI_UNDEFINED;
}

int *ranks_places(const int *ranks, int size) {
    int *places = ranks_allocate(comm_world.size);
    for (int i = 0; i < comm_world.size; i++) places[i] = MPI_UNDEFINED;
    for (int i = 0; i < size; i++) places[ranks[i]] = i;
    return places;
}

int ranks_compare(const int *first, int first_size, const int *second, int second_size) {
    if (first_size != second_size) return MPI_UNEQUAL;
    if (!memcmp(first, second, (size_t)first_size * sizeof(int))) return MPI_IDENT;
    int *places = ranks_places(first, first_size), result = MPI_SIMILAR;
    for (int i = 0; i < second_size; i++)
        if (places[second[i]] == MPI_UNDEFINED) result = MPI_UNEQUAL;
    free(places);
    return result;
}

int group_find(const struct comm *comm, MPI_Group handle, const struct group **group) {
    *group = handle == MPI_GROUP_EMPTY ? &empty : table_find(&groups, (uintptr_t)handle);
    return *group ? MPI_SUCCESS : layer_error(comm, MPI_ERR_GROUP, "the group is null, freed or invalid");
}

/* MPI_Comm_group alone would give the same handle each time. */
static MPI_Group stand_in(void) {
    MPI_Group self, handle;
    REAL(Comm_group)(comm_private, &self);
    REAL(Group_incl)(self, 1, &(int){0}, &handle);
    REAL(Group_free)(&self);
    return handle;
}

MPI_Group group_new(const int *ranks, int size) {
    if (!size) return MPI_GROUP_EMPTY;
    struct group *group = layer_allocate(sizeof *group + (size_t)size * sizeof(int));
    group->size = size;
    group->rank = ranks_place(ranks, size, comm_world.rank);
    memcpy(group->ranks, ranks, (size_t)size * sizeof(int));
    MPI_Group handle = stand_in();
    table_put(&groups, (uintptr_t)handle, group);
    return handle;
}

SERVE(Group_free, (MPI_Group *handle), (handle)) {
    const struct group *group;
    TRY(group_find(NULL, *handle, &group));
    if (group != &empty) {
        free(table_remove(&groups, (uintptr_t)*handle));
        REAL(Group_free)(handle);
    }
    *handle = MPI_GROUP_NULL;
    return MPI_SUCCESS;
}

SERVE(Group_size, (MPI_Group handle, int *size), (handle, size)) {
    const struct group *group;
    TRY(group_find(NULL, handle, &group));
    *size = group->size;
    return MPI_SUCCESS;
}

SERVE(Group_rank, (MPI_Group handle, int *rank), (handle, rank)) {
    const struct group *group;
    TRY(group_find(NULL, handle, &group));
    *rank = group->rank;
    return MPI_SUCCESS;
}

SERVE(Group_compare, (MPI_Group first, MPI_Group second, int *result), (first, second, result)) {
    const struct group *a, *b;
    TRY(group_find(NULL, first, &a));
    TRY(group_find(NULL, second, &b));
    *result = ranks_compare(a->ranks, a->size, b->ranks, b->size);
    return MPI_SUCCESS;
}

static int no_such_rank(const struct group *group, int rank) {
    return layer_error(NULL, MPI_ERR_RANK, "there is no rank %d in a group of %d", rank, group->size);
}

SERVE(Group_translate_ranks, (MPI_Group first, int count, const int ranks[], MPI_Group second, int translated[]),
      (first, count, ranks, second, translated)) {
    const struct group *a, *b;
    TRY(group_find(NULL, first, &a));
    TRY(group_find(NULL, second, &b));
    if (count < 0) return layer_error(NULL, MPI_ERR_ARG, "the count is %d", count);
    for (int i = 0; i < count; i++)
        if (ranks[i] != MPI_PROC_NULL && (ranks[i] < 0 || ranks[i] >= a->size)) return no_such_rank(a, ranks[i]);
    int *places = ranks_places(b->ranks, b->size);
    for (int i = 0; i < count; i++)
        translated[i] = ranks[i] == MPI_PROC_NULL ? MPI_PROC_NULL : places[a->ranks[ranks[i]]];
    free(places);
    return MPI_SUCCESS;
}

/* Writes the members of `group` that are, or are not, among `others`, and returns how many. */
static int sift(const struct group *group, const int *others, int other_count, bool among, int *sifted) {
    int *places = ranks_places(others, other_count), size = 0;
    for (int i = 0; i < group->size; i++)
        if ((places[group->ranks[i]] != MPI_UNDEFINED) == among) sifted[size++] = group->ranks[i];
    free(places);
    return size;
}

enum operation { UNION, INTERSECTION, DIFFERENCE };

static int combine(enum operation operation, MPI_Group first, MPI_Group second, MPI_Group *made) {
    const struct group *a, *b;
    TRY(group_find(NULL, first, &a));
    TRY(group_find(NULL, second, &b));
    int *ranks = ranks_allocate(a->size + b->size), size;
    if (operation == UNION) {
        memcpy(ranks, a->ranks, (size_t)a->size * sizeof(int));
        size = a->size + sift(b, a->ranks, a->size, false, ranks + a->size);
    } else {
        size = sift(a, b->ranks, b->size, operation == INTERSECTION, ranks);
    }
    *made = group_new(ranks, size);
    free(ranks);
    return MPI_SUCCESS;
}

#define SERVE_OPERATION(name, operation) \
    SERVE_AS(name, (MPI_Group first, MPI_Group second, MPI_Group *made), (first, second, made), \
             combine(operation, first, second, made))

SERVE_OPERATION(Group_union, UNION);
SERVE_OPERATION(Group_intersection, INTERSECTION);
SERVE_OPERATION(Group_difference, DIFFERENCE);

/* The members that a call has named so far. */
struct selection {
    const struct group *group;
    int size;
    int *ranks;
    bool *named;
};

static int select_rank(struct selection *selection, int rank) {
    if (rank < 0 || rank >= selection->group->size) return no_such_rank(selection->group, rank);
    if (selection->named[rank]) return layer_error(NULL, MPI_ERR_RANK, "rank %d is named twice", rank);
    selection->named[rank] = true;
    selection->ranks[selection->size++] = selection->group->ranks[rank];
    return MPI_SUCCESS;
}

static int select_range(struct selection *selection, const int range[3]) {
    int first = range[0], last = range[1], stride = range[2];
    if (!stride || (stride > 0 ? first > last : first < last))
        return layer_error(NULL, MPI_ERR_ARG, "steps of %d do not lead from %d to %d", stride, first, last);
    for (int64_t rank = first; stride > 0 ? rank <= last : rank >= last; rank += stride)
        TRY(select_rank(selection, (int)rank));
    return MPI_SUCCESS;
}

/* Takes `count` ranges if there are any, and otherwise `count` ranks. */
static int subgroup(bool include, MPI_Group handle, int count, const int *ranks, int ranges[][3], MPI_Group *made) {
    const struct group *group;
    TRY(group_find(NULL, handle, &group));
    if (count < 0 || (count && !ranks && !ranges)) return layer_error(NULL, MPI_ERR_ARG, "no list of %d", count);
    struct selection selection = {group, 0, ranks_allocate(group->size), layer_allocate((size_t)group->size)};
    memset(selection.named, 0, (size_t)group->size);
    int result = MPI_SUCCESS;
    for (int i = 0; i < count && result == MPI_SUCCESS; i++)
        result = ranges ? select_range(&selection, ranges[i]) : select_rank(&selection, ranks[i]);
    if (result == MPI_SUCCESS) {
        if (!include) selection.size = sift(group, selection.ranks, selection.size, false, selection.ranks);
        *made = group_new(selection.ranks, selection.size);
    }
    free(selection.ranks);
    free(selection.named);
    return result;
}

SERVE_AS(Group_incl, (MPI_Group group, int count, const int ranks[], MPI_Group *made), (group, count, ranks, made),
         subgroup(true, group, count, ranks, NULL, made));
SERVE_AS(Group_excl, (MPI_Group group, int count, const int ranks[], MPI_Group *made), (group, count, ranks, made),
         subgroup(false, group, count, ranks, NULL, made));
SERVE_AS(Group_range_incl, (MPI_Group group, int count, int ranges[][3], MPI_Group *made),
         (group, count, ranges, made), subgroup(true, group, count, NULL, ranges, made));
SERVE_AS(Group_range_excl, (MPI_Group group, int count, int ranges[][3], MPI_Group *made),
         (group, count, ranges, made), subgroup(false, group, count, NULL, ranges, made));
