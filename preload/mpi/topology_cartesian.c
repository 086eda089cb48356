/* Cartesian topologies. Ranks run in row-major order. */
#include <stdlib.h>

#include "comm.h"

struct grid {
    struct comm *comm;
    int dimensions;
    const int *lengths, *periodic;
};

static int grid_find(MPI_Comm handle, struct grid *grid) {
    TRY(topology_find(handle, MPI_CART, &grid->comm));
    const struct topology *topology = grid->comm->topology;
    grid->dimensions = topology->first_count;
    grid->lengths = topology->values;
    grid->periodic = topology->values + grid->dimensions;
    return MPI_SUCCESS;
}

/* How many ranks apart two neighbours along `axis` are. */
static int stride(const struct grid *grid, int axis) {
    int product = 1;
    for (int later = axis + 1; later < grid->dimensions; later++) product *= grid->lengths[later];
    return product;
}

static int coordinate(const struct grid *grid, int rank, int axis) {
    return rank / stride(grid, axis) % grid->lengths[axis];
}

/* Gives -1 beyond an edge. */
static int wrap(const struct grid *grid, int axis, int64_t position) {
    int length = grid->lengths[axis];
    if (grid->periodic[axis]) return (int)((position % length + length) % length);
    return position >= 0 && position < length ? (int)position : -1;
}

static int neighbour(const struct grid *grid, int axis, int64_t distance) {
    int here = coordinate(grid, grid->comm->rank, axis), there = wrap(grid, axis, here + distance);
    return there < 0 ? MPI_PROC_NULL : grid->comm->rank + (there - here) * stride(grid, axis);
}

/* Completes a new communicator's topology. */
static int note_neighbours(MPI_Comm handle) {
    struct grid grid;
    if (handle == MPI_COMM_NULL) return MPI_SUCCESS;
    TRY(grid_find(handle, &grid));
    int *neighbours = grid.comm->topology->values + 2 * grid.dimensions;
    for (int i = 0; i < 2 * grid.dimensions; i++) neighbours[i] = neighbour(&grid, i / 2, i % 2 ? 1 : -1);
    return MPI_SUCCESS;
}

static int count_cells(const struct comm *comm, int dimensions, const int *lengths, int *cells) {
    *cells = 1;
    if (dimensions < 0) return layer_error(comm, MPI_ERR_DIMS, "there are %d dimensions", dimensions);
    for (int axis = 0; axis < dimensions; axis++) {
        if (lengths[axis] <= 0) return layer_error(comm, MPI_ERR_DIMS, "dimension %d is %d", axis, lengths[axis]);
        if (lengths[axis] > comm->size / *cells)
            return layer_error(comm, MPI_ERR_ARG, "the grid is larger than the %d ranks", comm->size);
        *cells *= lengths[axis];
    }
    return MPI_SUCCESS;
}

static int check_room(const struct grid *grid, int room) {
    if (room >= grid->dimensions) return MPI_SUCCESS;
    return layer_error(grid->comm, MPI_ERR_ARG, "there is room for %d of %d dimensions", room, grid->dimensions);
}

SERVE(Cart_create,
      (MPI_Comm handle, int dimensions, const int lengths[], const int periodic[], int reorder, MPI_Comm *made),
      (handle, dimensions, lengths, periodic, reorder, made)) {
    (void)reorder;
    struct comm *comm;
    int cells;
    *made = MPI_COMM_NULL;
    TRY(comm_find_intra(handle, &comm));
    TRY(count_cells(comm, dimensions, lengths, &cells));
    struct topology *topology = topology_new(MPI_CART, dimensions, dimensions, false);
    for (int axis = 0; axis < dimensions; axis++) {
        topology->values[axis] = lengths[axis];
        topology->values[dimensions + axis] = periodic[axis] != 0;
    }
    *made = topology_apply(comm, cells, topology);
    return note_neighbours(*made);
}

SERVE(Cart_map, (MPI_Comm handle, int dimensions, const int lengths[], const int periodic[], int *rank),
      (handle, dimensions, lengths, periodic, rank)) {
    (void)periodic;
    struct comm *comm;
    int cells;
    TRY(comm_find_intra(handle, &comm));
    TRY(count_cells(comm, dimensions, lengths, &cells));
    *rank = comm->rank < cells ? comm->rank : MPI_UNDEFINED;
    return MPI_SUCCESS;
}

SERVE(Cartdim_get, (MPI_Comm handle, int *dimensions), (handle, dimensions)) {
    struct grid grid;
    TRY(grid_find(handle, &grid));
    *dimensions = grid.dimensions;
    return MPI_SUCCESS;
}

SERVE(Cart_get, (MPI_Comm handle, int room, int lengths[], int periodic[], int coordinates[]),
      (handle, room, lengths, periodic, coordinates)) {
    struct grid grid;
    TRY(grid_find(handle, &grid));
    TRY(check_room(&grid, room));
    for (int axis = 0; axis < grid.dimensions; axis++) {
        lengths[axis] = grid.lengths[axis];
        periodic[axis] = grid.periodic[axis];
        coordinates[axis] = coordinate(&grid, grid.comm->rank, axis);
    }
    return MPI_SUCCESS;
}

SERVE(Cart_coords, (MPI_Comm handle, int rank, int room, int coordinates[]), (handle, rank, room, coordinates)) {
    struct grid grid;
    TRY(grid_find(handle, &grid));
    TRY(check_room(&grid, room));
    if (rank < 0 || rank >= grid.comm->size)
        return layer_error(grid.comm, MPI_ERR_RANK, "there is no rank %d among %d", rank, grid.comm->size);
    for (int axis = 0; axis < grid.dimensions; axis++) coordinates[axis] = coordinate(&grid, rank, axis);
    return MPI_SUCCESS;
}

SERVE(Cart_rank, (MPI_Comm handle, const int coordinates[], int *rank), (handle, coordinates, rank)) {
    struct grid grid;
    TRY(grid_find(handle, &grid));
    int found = 0;
    for (int axis = 0; axis < grid.dimensions; axis++) {
        int position = wrap(&grid, axis, coordinates[axis]);
        if (position < 0)
            return layer_error(grid.comm, MPI_ERR_ARG, "%d is outside dimension %d", coordinates[axis], axis);
        found = found * grid.lengths[axis] + position;
    }
    *rank = found;
    return MPI_SUCCESS;
}

SERVE(Cart_shift, (MPI_Comm handle, int axis, int distance, int *from, int *to), (handle, axis, distance, from, to)) {
    struct grid grid;
    TRY(grid_find(handle, &grid));
    if (axis < 0 || axis >= grid.dimensions)
        return layer_error(grid.comm, MPI_ERR_ARG, "there is no dimension %d among %d", axis, grid.dimensions);
    *from = neighbour(&grid, axis, -(int64_t)distance);
    *to = neighbour(&grid, axis, distance);
    return MPI_SUCCESS;
}

static bool in_my_slice(const struct grid *grid, const int *kept, int rank) {
    for (int axis = 0; axis < grid->dimensions; axis++)
        if (!kept[axis] && coordinate(grid, rank, axis) != coordinate(grid, grid->comm->rank, axis)) return false;
    return true;
}

SERVE(Cart_sub, (MPI_Comm handle, const int kept[], MPI_Comm *made), (handle, kept, made)) {
    struct grid grid;
    *made = MPI_COMM_NULL;
    TRY(grid_find(handle, &grid));
    int dimensions = 0;
    for (int axis = 0; axis < grid.dimensions; axis++) dimensions += kept[axis] != 0;
    struct topology *topology = topology_new(MPI_CART, dimensions, dimensions, false);
    for (int axis = 0, at = 0; axis < grid.dimensions; axis++) {
        if (!kept[axis]) continue;
        topology->values[at] = grid.lengths[axis];
        topology->values[dimensions + at++] = grid.periodic[axis];
    }

    int *ranks = ranks_allocate(grid.comm->size), size = 0;
    for (int rank = 0; rank < grid.comm->size; rank++)
        if (in_my_slice(&grid, kept, rank)) ranks[size++] = grid.comm->ranks[rank];
    *made = comm_stand_in(grid.comm);
    comm_new(*made, ranks, size, contexts_agree(grid.comm))->topology = topology;
    free(ranks);
    return note_neighbours(*made);
}
