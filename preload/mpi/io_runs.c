/* Takes a datatype apart into runs of bytes. Packing cannot tell them: a file's datatype may span more than memory. */
#include <stdlib.h>

#include "io.h"

/* The arguments that made a datatype, with integers and addresses in the order of the constructor's parameters. */
struct recipe {
    int combiner;
    int64_t *numbers;
    MPI_Datatype *parts;
    MPI_Count part_count;
};

struct envelope {
    MPI_Count integers, addresses, counts, parts;
    int combiner;
};

static struct envelope envelope_of(MPI_Datatype type) {
    struct envelope sizes = {0};
#if HAS_LARGE_COUNTS
    PMPI_Type_get_envelope_c(type, &sizes.integers, &sizes.addresses, &sizes.counts, &sizes.parts, &sizes.combiner);
#else
    int integers, addresses, parts;
    PMPI_Type_get_envelope(type, &integers, &addresses, &parts, &sizes.combiner);
    sizes.integers = integers, sizes.addresses = addresses, sizes.parts = parts;
#endif
    return sizes;
}

static struct recipe recipe_of(MPI_Datatype type) {
    struct envelope sizes = envelope_of(type);
    int *integers = layer_allocate(sizes.integers * sizeof *integers);
    MPI_Aint *addresses = layer_allocate(sizes.addresses * sizeof *addresses);
    MPI_Count *counts = layer_allocate(sizes.counts * sizeof *counts);
    MPI_Datatype *parts = layer_allocate(sizes.parts * sizeof *parts);
#if HAS_LARGE_COUNTS
    PMPI_Type_get_contents_c(type, sizes.integers, sizes.addresses, sizes.counts, sizes.parts, integers, addresses,
                             counts, parts);
#else
    PMPI_Type_get_contents(type, sizes.integers, sizes.addresses, sizes.parts, integers, addresses, parts);
#endif
    /* A large-count constructor's counts are listed apart, and belong after this many of its integers. */
    int leading = sizes.combiner == MPI_COMBINER_SUBARRAY ? 1 : sizes.combiner == MPI_COMBINER_DARRAY ? 3 : 0;
    int64_t *numbers = layer_allocate((sizes.integers + sizes.addresses + sizes.counts) * sizeof *numbers);
    int64_t *next = numbers;
    for (MPI_Count i = 0; i < leading; i++) *next++ = integers[i];
    for (MPI_Count i = 0; i < sizes.counts; i++) *next++ = counts[i];
    for (MPI_Count i = leading; i < sizes.integers; i++) *next++ = integers[i];
    for (MPI_Count i = 0; i < sizes.addresses; i++) *next++ = addresses[i];
    free(integers);
    free(addresses);
    free(counts);
    return (struct recipe){sizes.combiner, numbers, parts, sizes.parts};
}

static void recipe_free(struct recipe recipe) {
    for (MPI_Count i = 0; i < recipe.part_count; i++)
        if (!type_is_predefined(recipe.parts[i])) REAL(Type_free)(&recipe.parts[i]);
    free(recipe.parts);
    free(recipe.numbers);
}

static void append(struct runs *runs, int64_t offset, int64_t bytes) {
    struct run *last = runs->count ? &runs->at[runs->count - 1] : NULL;
    if (bytes == 0) return;
    if (last && last->offset + last->bytes == offset) {
        last->bytes += bytes;
        return;
    }
    struct run run = {offset, bytes, last ? last->before + last->bytes : 0};
    if (runs->count == runs->capacity) {
        runs->capacity = 2 * runs->capacity + 4;
        runs->at = realloc(runs->at, runs->capacity * sizeof run);
        if (!runs->at) layer_stop("no memory for the %zu runs of a file's datatype", runs->count);
    }
    runs->at[runs->count++] = run;
}

struct part {
    struct runs runs;
    MPI_Aint extent;
};

static struct part part_of(MPI_Datatype type) {
    struct part part = {runs_of(type), 0};
    MPI_Aint lb;
    PMPI_Type_get_extent(type, &lb, &part.extent);
    return part;
}

static void append_block(struct runs *runs, const struct part *part, int64_t offset, int64_t count) {
    const struct run *at = part->runs.at;
    if (part->runs.count == 1 && at->bytes == part->extent) {
        append(runs, offset + at->offset, count * at->bytes);
        return;
    }
    for (int64_t element = 0; element < count; element++)
        for (size_t i = 0; i < part->runs.count; i++)
            append(runs, offset + element * part->extent + at[i].offset, at[i].bytes);
}

/* The indices of one dimension of an array: `block` of them from `first` on, and again every `period`. */
struct axis {
    int64_t length, first, block, period;
};

/* `axes` go from the slowest dimension to the fastest. `row` is the index that the earlier dimensions make. */
static void append_array(struct runs *runs, const struct part *part, const struct axis *axes, int count, int64_t row) {
    row *= axes->length;
    for (int64_t first = axes->first; axes->block > 0 && first < axes->length; first += axes->period) {
        int64_t block = axes->block < axes->length - first ? axes->block : axes->length - first;
        if (count == 1) append_block(runs, part, (row + first) * part->extent, block);
        for (int64_t i = 0; count > 1 && i < block; i++) append_array(runs, part, axes + 1, count - 1, row + first + i);
    }
}

static struct axis distributed_axis(int64_t length, int64_t how, int64_t block, int64_t processes, int64_t process) {
    if (how == MPI_DISTRIBUTE_NONE) return (struct axis){length, 0, length, length};
    if (block == MPI_DISTRIBUTE_DFLT_DARG) block = how == MPI_DISTRIBUTE_CYCLIC ? 1 : (length - 1) / processes + 1;
    return (struct axis){length, process * block, block, processes * block};
}

static void append_subarray_or_darray(struct runs *runs, const struct part *part, struct recipe recipe) {
    bool distributed = recipe.combiner == MPI_COMBINER_DARRAY;
    const int64_t *lists = recipe.numbers + (distributed ? 3 : 1);
    int count = (int)lists[-1];
    bool reversed = lists[(distributed ? 4 : 3) * count] == MPI_ORDER_FORTRAN;
    struct axis *axes = layer_allocate(count * sizeof *axes);
    int64_t rank = recipe.numbers[1];
    for (int i = count - 1; i >= 0; i--) {
        struct axis *axis = &axes[reversed ? count - 1 - i : i];
        if (distributed) {
            int64_t processes = lists[3 * count + i];
            *axis = distributed_axis(lists[i], lists[count + i], lists[2 * count + i], processes, rank % processes);
            rank /= processes;
        } else {
            *axis = (struct axis){lists[i], lists[2 * count + i], lists[count + i], lists[i]};
        }
    }
    if (count > 0) append_array(runs, part, axes, count, 0);
    free(axes);
}

/* For every combiner that has one part. */
static void append_derived(struct runs *runs, const struct part *part, struct recipe recipe) {
    const int64_t *n = recipe.numbers;
    int combiner = recipe.combiner;
    bool in_elements =
        combiner == MPI_COMBINER_VECTOR || combiner == MPI_COMBINER_INDEXED || combiner == MPI_COMBINER_INDEXED_BLOCK;
    int64_t unit = in_elements ? part->extent : 1;
    switch (combiner) {
    case MPI_COMBINER_DUP:
    case MPI_COMBINER_RESIZED:
        append_block(runs, part, 0, 1);
        break;
    case MPI_COMBINER_CONTIGUOUS:
        append_block(runs, part, 0, n[0]);
        break;
    case MPI_COMBINER_VECTOR:
    case MPI_COMBINER_HVECTOR:
        for (int64_t i = 0; i < n[0]; i++) append_block(runs, part, i * n[2] * unit, n[1]);
        break;
    case MPI_COMBINER_INDEXED:
    case MPI_COMBINER_HINDEXED:
        for (int64_t i = 0; i < n[0]; i++) append_block(runs, part, n[1 + n[0] + i] * unit, n[1 + i]);
        break;
    case MPI_COMBINER_INDEXED_BLOCK:
    case MPI_COMBINER_HINDEXED_BLOCK:
        for (int64_t i = 0; i < n[0]; i++) append_block(runs, part, n[2 + i] * unit, n[1]);
        break;
    case MPI_COMBINER_SUBARRAY:
    case MPI_COMBINER_DARRAY:
        append_subarray_or_darray(runs, part, recipe);
        break;
    default:
        layer_refuse(NULL, "a file view with this kind of datatype");
    }
}

struct runs runs_of(MPI_Datatype type) {
    struct runs runs = {0};
    MPI_Count size;
    PMPI_Type_size_x(type, &size);
    if (size == 0) return runs;
    if (type_is_predefined(type)) {
        /* The only one with a gap inside. */
        bool gap = type == MPI_SHORT_INT;
        append(&runs, 0, gap ? (MPI_Count)sizeof(short) : size);
        if (gap) append(&runs, _Alignof(int), sizeof(int));
        return runs;
    }
    struct recipe recipe = recipe_of(type);
    for (MPI_Count i = 0; i < recipe.part_count; i++) {
        struct part part = part_of(recipe.parts[i]);
        const int64_t *n = recipe.numbers;
        if (recipe.combiner == MPI_COMBINER_STRUCT) append_block(&runs, &part, n[1 + n[0] + i], n[1 + i]);
        else append_derived(&runs, &part, recipe);
        free(part.runs.at);
    }
    recipe_free(recipe);
    return runs;
}
