/* Collectives over packed bytes in a logarithmic number of rounds. They make no call of the real MPI.
 *
 * In a binomial tree, `place` is a rank's distance from the root. The subtree of a place holds as many of the
 * following places as its lowest set bit says, and the root's holds all. */
#include <stdlib.h>
#include <string.h>

#include "coll.h"

struct tree {
    int size, root, place;
    /* The distance to the parent. Children are at every smaller power of two. */
    int reach;
};

static struct tree tree_of(const struct comm *comm, int root) {
    struct tree tree = {comm->size, root, (comm->rank - root + comm->size) % comm->size, 1};
    while (tree.reach < tree.size && !(tree.place & tree.reach)) tree.reach *= 2;
    return tree;
}

static int rank_at(struct tree tree, int distance) { return (tree.root + tree.place + distance) % tree.size; }

/* How many of the `count` places from `distance` on exist. */
static uint64_t places_at(struct tree tree, int distance, int count) {
    int left = tree.size - tree.place - distance;
    return left < 0 ? 0 : left < count ? left : count;
}

/* Copies `bytes`, beginning at `first` and going round. */
static void rotate(char *to, const char *from, uint64_t bytes, uint64_t first) {
    memcpy(to, from + first, bytes - first);
    memcpy(to + bytes - first, from, first);
}

void coll_barrier(struct comm *comm) {
    for (int distance = 1; distance < comm->size; distance *= 2) {
        char nothing = 0;
        coll_send(comm, (comm->rank + distance) % comm->size, TAG_BARRIER, &nothing, 0);
        coll_receive(comm, (comm->rank - distance + comm->size) % comm->size, TAG_BARRIER, &nothing, 0);
    }
}

void coll_bcast_bytes(struct comm *comm, void *data, uint64_t bytes, int root) {
    if (bytes == 0) return;
    struct tree tree = tree_of(comm, root);
    if (tree.place) bytes = coll_receive(comm, rank_at(tree, -tree.reach), TAG_BCAST, data, bytes);
    for (int child = tree.reach / 2; child > 0; child /= 2)
        if (places_at(tree, child, 1)) coll_send(comm, rank_at(tree, child), TAG_BCAST, data, bytes);
}

void tree_gather(const struct comm *comm, const void *mine, void *all, uint64_t bytes_each, int root) {
    struct tree tree = tree_of(comm, root);
    uint64_t bytes = places_at(tree, 0, tree.reach) * bytes_each;
    char *subtree = layer_allocate(bytes);
    memcpy(subtree, mine, bytes_each);
    for (int child = 1; child < tree.reach && places_at(tree, child, 1); child *= 2)
        coll_receive(comm, rank_at(tree, child), TAG_GATHER, subtree + child * bytes_each,
                     places_at(tree, child, child) * bytes_each);
    if (tree.place)
        coll_send(comm, rank_at(tree, -tree.reach), TAG_GATHER, subtree, bytes);
    else
        rotate(all, subtree, bytes, bytes - root * bytes_each);
    free(subtree);
}

void tree_scatter(const struct comm *comm, const void *all, void *mine, uint64_t bytes_each, int root) {
    struct tree tree = tree_of(comm, root);
    uint64_t bytes = places_at(tree, 0, tree.reach) * bytes_each;
    char *subtree = layer_allocate(bytes);
    if (tree.place)
        coll_receive(comm, rank_at(tree, -tree.reach), TAG_SCATTER, subtree, bytes);
    else
        rotate(subtree, all, bytes, root * bytes_each);
    for (int child = tree.reach / 2; child > 0; child /= 2)
        if (places_at(tree, child, 1))
            coll_send(comm, rank_at(tree, child), TAG_SCATTER, subtree + child * bytes_each,
                      places_at(tree, child, child) * bytes_each);
    if (mine) memcpy(mine, subtree, bytes_each);
    free(subtree);
}

/* The bytes of `count` ranks from `first` on, going round. */
static uint64_t bytes_of(const uint64_t *starts, int size, int first, int count) {
    int end = first + count;
    return end <= size ? starts[end] - starts[first] : starts[size] - starts[first] + starts[end - size];
}

/* Bruck's: a rank holds the bytes of the ranks that follow it, and doubles their number in each round. */
void tree_allgather(const struct comm *comm, char *all, const uint64_t *starts) {
    int rank = comm->rank, size = comm->size;
    if (starts[size] == 0) return;
    char *held = layer_allocate(starts[size]);
    memcpy(held, all + starts[rank], bytes_of(starts, size, rank, 1));
    for (int distance = 1; distance < size; distance *= 2) {
        int count = distance < size - distance ? distance : size - distance, from = (rank + distance) % size;
        coll_send(comm, (rank - distance + size) % size, TAG_ALLGATHER, held, bytes_of(starts, size, rank, count));
        coll_receive(comm, from, TAG_ALLGATHER, held + bytes_of(starts, size, rank, distance),
                     bytes_of(starts, size, from, count));
    }
    rotate(all, held, starts[size], starts[size] - starts[rank]);
    free(held);
}

void coll_allgather_bytes(struct comm *comm, const void *mine, void *all, uint64_t bytes_each) {
    if (bytes_each == 0) return;
    uint64_t *starts = layer_allocate((comm->size + 1) * sizeof *starts);
    for (int rank = 0; rank <= comm->size; rank++) starts[rank] = rank * bytes_each;
    memmove((char *)all + starts[comm->rank], mine, bytes_each);
    tree_allgather(comm, all, starts);
    free(starts);
}
