/* What the layer must know of the real MPI's datatypes to turn a buffer into bytes and back. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "layer.h"

/* Trying a larger element out would cost a datatype that is used once more than it could save. */
enum { TRIAL_BYTES_MAX = 4096 };

struct table datatype_table = TABLE_EMPTY;

#if HAS_LARGE_COUNTS
typedef MPI_Count pack_count;
#define PACK_BYTES_MAX INT64_MAX
#define PACK PMPI_Pack_c
#define UNPACK PMPI_Unpack_c
#else
typedef int pack_count;
#define PACK_BYTES_MAX INT_MAX
#define PACK PMPI_Pack
#define UNPACK PMPI_Unpack
#endif

static int combiner_of(MPI_Datatype handle) {
    pack_count integers, addresses, types;
    int combiner;
#if HAS_LARGE_COUNTS
    MPI_Count counts;
    PMPI_Type_get_envelope_c(handle, &integers, &addresses, &counts, &types, &combiner);
#else
    PMPI_Type_get_envelope(handle, &integers, &addresses, &types, &combiner);
#endif
    return combiner;
}

bool type_is_predefined(MPI_Datatype handle) {
    int combiner = combiner_of(handle);
    return combiner == MPI_COMBINER_NAMED || combiner == MPI_COMBINER_F90_REAL ||
           combiner == MPI_COMBINER_F90_COMPLEX || combiner == MPI_COMBINER_F90_INTEGER;
}

/* What a contiguous or duplicated datatype was made of. */
static MPI_Datatype part_of(MPI_Datatype handle) {
    int integer;
    MPI_Aint address;
    MPI_Datatype part;
#if HAS_LARGE_COUNTS
    MPI_Count count;
    PMPI_Type_get_contents_c(handle, 1, 1, 1, 1, &integer, &address, &count, &part);
#else
    PMPI_Type_get_contents(handle, 1, 1, 1, &integer, &address, &part);
#endif
    return part;
}

static struct datatype measure(MPI_Datatype handle) {
    struct datatype type = {.handle = handle, .holders = 1};
    MPI_Count size;
    MPI_Aint lb;
    PMPI_Type_size_x(handle, &size);
    PMPI_Type_get_extent(handle, &lb, &type.extent);
    PMPI_Type_get_true_extent(handle, &type.true_lb, &type.true_extent);
    type.size = (uint64_t)size;
    return type;
}

/* A datatype without gaps may still list its bytes in another order, so pack their offsets and look. */
static bool packs_in_order(const struct datatype *type) {
    unsigned char memory[TRIAL_BYTES_MAX], packed[TRIAL_BYTES_MAX];
    for (int shift = 0; shift <= 8; shift += 8) {
        for (uint64_t at = 0; at < type->size; at++) memory[at] = (unsigned char)(at >> shift);
        pack_count position = 0;
        void *buffer = (void *)((uintptr_t)memory - (uintptr_t)type->true_lb);
        if (PACK(buffer, 1, type->handle, packed, sizeof packed, &position, comm_private) != MPI_SUCCESS) return false;
        if (memcmp(memory, packed, type->size)) return false;
    }
    return true;
}

static bool is_dense(const struct datatype *type) {
    if (!type->size) return true;
    if (type->extent != (MPI_Aint)type->size || type->true_extent != type->extent) return false;
    int combiner = combiner_of(type->handle);
    if (combiner == MPI_COMBINER_NAMED) return true;
    if (type->size <= TRIAL_BYTES_MAX) return packs_in_order(type);
    if (combiner != MPI_COMBINER_CONTIGUOUS && combiner != MPI_COMBINER_DUP) return false;

    struct datatype part = measure(part_of(type->handle));
    bool dense = is_dense(&part);
    if (!type_is_predefined(part.handle)) REAL(Type_free)(&part.handle);
    return dense;
}

struct datatype *datatype_learn(MPI_Datatype handle) {
    if (!handle || handle == MPI_DATATYPE_NULL) return NULL;
    /* Unlike the queries, packing reports a bad datatype to a communicator of our choice. */
    pack_count bytes = 0;
    char nothing = 0;
    if (PACK(&nothing, 0, handle, &nothing, 1, &bytes, comm_private) != MPI_SUCCESS) return NULL;

    struct datatype *type = layer_allocate(sizeof *type);
    *type = measure(handle);
    type->dense = is_dense(type);
    table_put(&datatype_table, (uintptr_t)handle, type);
    return type;
}

/* MPICH 4.0 cannot pack at MPI_BOTTOM, so this gives the same element as seen from `anchor`. */
static MPI_Datatype anchored(const struct datatype *type, const void *anchor) {
    MPI_Datatype moved, spaced;
    PMPI_Type_create_hindexed_block(1, 1, &(MPI_Aint){-(MPI_Aint)anchor}, type->handle, &moved);
    PMPI_Type_create_resized(moved, 0, type->extent, &spaced);
    PMPI_Type_commit(&spaced);
    REAL(Type_free)(&moved);
    return spaced;
}

/* Packs or unpacks whole elements, in as few calls as the real MPI's counts allow. */
static void convert(const struct datatype *type, const void *buffer, MPI_Count count, char *packed, bool packing) {
    MPI_Count batch = (MPI_Count)(PACK_BYTES_MAX / type->size);
    if (!batch) layer_stop("this MPI cannot pack an element of %llu bytes", (unsigned long long)type->size);
    MPI_Datatype handle = type->handle;
    if (buffer == MPI_BOTTOM) {
        buffer = datatype_start(type, buffer);
        handle = anchored(type, buffer);
    }
    for (MPI_Count done = 0; done < count; done += batch) {
        pack_count elements = (pack_count)(count - done < batch ? count - done : batch), position = 0;
        pack_count bytes = (pack_count)((uint64_t)elements * type->size);
        void *memory = datatype_element(type, buffer, done);
        int result = packing ? PACK(memory, elements, handle, packed, bytes, &position, comm_private)
                             : UNPACK(packed, bytes, &position, memory, elements, handle, comm_private);
        if (result != MPI_SUCCESS || position != bytes) layer_stop("the MPI could not pack or unpack the datatype");
        packed += bytes;
    }
    if (handle != type->handle) REAL(Type_free)(&handle);
}

void datatype_pack(const struct datatype *type, const void *buffer, MPI_Count count, void *packed) {
    if (!count || !type->size) return;
    if (type->dense) memcpy(packed, datatype_start(type, buffer), (uint64_t)count * type->size);
    else convert(type, buffer, count, packed, true);
}

void datatype_unpack(const struct datatype *type, void *buffer, const void *packed, uint64_t bytes) {
    if (!bytes) return;
    if (type->dense) {
        memcpy(datatype_start(type, buffer), packed, bytes);
        return;
    }
    MPI_Count whole = (MPI_Count)(bytes / type->size);
    uint64_t rest = bytes % type->size;
    convert(type, buffer, whole, (char *)packed, false);
    if (!rest) return;

    /* MPI_Unpack takes whole elements only, so complete the last one with what the buffer holds already. */
    char *element = layer_allocate(type->size);
    void *last = datatype_element(type, buffer, whole);
    convert(type, last, 1, element, true);
    memcpy(element, (const char *)packed + (bytes - rest), rest);
    convert(type, last, 1, element, false);
    free(element);
}

/* Runs the callbacks of the datatype's attributes. */
static int really_free(MPI_Datatype *handle) {
    const char *call = layer_step_out();
    int result = REAL(Type_free)(handle);
    layer_step_in(call);
    return result;
}

void datatype_destroy(struct datatype *type) {
    really_free(&type->handle);
    free(type);
}

SERVE(Type_free, (MPI_Datatype *handle), (handle)) {
    struct datatype *type = handle ? table_remove(&datatype_table, (uintptr_t)*handle) : NULL;
    if (type && type->holders > 1) {
        datatype_release(type);
        *handle = MPI_DATATYPE_NULL;
        return MPI_SUCCESS;
    }
    free(type);
    return really_free(handle);
}
