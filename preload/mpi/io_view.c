/* File views, and the pointers into them. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "io.h"

struct view view_new(int64_t start, struct datatype *etype, struct datatype *filetype) {
    return (struct view){start, datatype_hold(etype), datatype_hold(filetype), runs_of(filetype->handle)};
}

void view_free(struct view *view) {
    datatype_release(view->etype);
    datatype_release(view->filetype);
    free(view->runs.at);
}

int64_t view_offset(const struct view *view, int64_t place, uint64_t *bytes) {
    const struct run *runs = view->runs.at;
    int64_t size = view->filetype->size;
    if (size == 0) return view->start;
    if (view->runs.count == 1 && size == view->filetype->extent) return view->start + runs->offset + place;
    size_t low = 0;
    for (size_t high = view->runs.count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        *(runs[middle].before <= place % size ? &low : &high) = middle;
    }
    int64_t within = place % size - runs[low].before;
    if (*bytes > (uint64_t)(runs[low].bytes - within)) *bytes = runs[low].bytes - within;
    return view->start + place / size * view->filetype->extent + runs[low].offset + within;
}

/* By bisection, since the offsets of a view ascend. */
int64_t view_place(const struct view *view, int64_t offset) {
    if (view->filetype->size == 0) return 0;
    int64_t low = 0, high = (offset / view->filetype->extent + 1) * view->filetype->size;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (view_offset(view, middle, &(uint64_t){0}) < offset) low = middle + 1;
        else high = middle;
    }
    return low;
}

static int64_t offset_of(const struct file *file, MPI_Offset position) {
    return view_offset(&file->view, position * file->view.etype->size, &(uint64_t){0});
}

SERVE(File_set_view,
      (MPI_File handle, MPI_Offset start, MPI_Datatype element, MPI_Datatype tile, const char *format, MPI_Info info),
      (handle, start, element, tile, format, info)) {
    (void)info;
    struct file *file;
    TRY(file_find(handle, &file));
    struct datatype *etype = datatype_find(element), *filetype = datatype_find(tile);
    if (!etype || !filetype) return file_error(file, MPI_ERR_TYPE, "a datatype is null or not committed");
    if (etype->size == 0 || filetype->size % etype->size || (filetype->size && filetype->extent <= 0))
        return file_error(file, MPI_ERR_TYPE, "the filetype is not made of whole etypes");
    if (start == MPI_DISPLACEMENT_CURRENT) start = offset_of(file, file->shared_position);
    if (start < 0 || !format) return file_error(file, MPI_ERR_ARG, "the displacement is negative, or the format null");
    if (strcasecmp(format, "external32") == 0) layer_refuse(NULL, "the data representation \"external32\"");
    if (strcasecmp(format, "native") != 0 && strcasecmp(format, "internal") != 0)
        return file_error(file, MPI_ERR_UNSUPPORTED_DATAREP, "the data representation is unknown");
    struct view view = view_new(start, etype, filetype);
    view_free(&file->view);
    file->view = view;
    file->position = file->shared_position = 0;
    coll_barrier(file->comm);
    return MPI_SUCCESS;
}

static MPI_Datatype copy_for_program(const struct datatype *type) {
    MPI_Datatype copy = type->handle;
    if (!type_is_predefined(copy)) PMPI_Type_dup(type->handle, &copy);
    return copy;
}

SERVE(File_get_view, (MPI_File handle, MPI_Offset *start, MPI_Datatype *etype, MPI_Datatype *filetype, char *format),
      (handle, start, etype, filetype, format)) {
    struct file *file;
    TRY(file_find(handle, &file));
    *start = file->view.start;
    *etype = copy_for_program(file->view.etype);
    *filetype = copy_for_program(file->view.filetype);
    strcpy(format, "native");
    return MPI_SUCCESS;
}

static int seek(MPI_File handle, MPI_Offset distance, int whence, bool shared) {
    struct file *file;
    TRY(file_find(handle, &file));
    MPI_Offset *position = shared ? &file->shared_position : &file->position, from = 0;
    if (whence == MPI_SEEK_CUR) {
        from = *position;
    } else if (whence == MPI_SEEK_END) {
        int64_t size = shared && file->comm->rank != 0 ? 0 : disk_size(&file->disk);
        if (shared) coll_bcast_bytes(file->comm, &size, sizeof size, 0);
        TRY(file_check(file, file->disk.path, size));
        from = (view_place(&file->view, size) + file->view.etype->size - 1) / file->view.etype->size;
    } else if (whence != MPI_SEEK_SET) {
        return file_error(file, MPI_ERR_ARG, "`whence` is none of MPI_SEEK_SET, MPI_SEEK_CUR and MPI_SEEK_END");
    }
    if (from + distance < 0) return file_error(file, MPI_ERR_ARG, "the position would be negative");
    *position = from + distance;
    return MPI_SUCCESS;
}

SERVE_AS(File_seek, (MPI_File handle, MPI_Offset distance, int whence), (handle, distance, whence),
         seek(handle, distance, whence, false));
SERVE_AS(File_seek_shared, (MPI_File handle, MPI_Offset distance, int whence), (handle, distance, whence),
         seek(handle, distance, whence, true));

SERVE(File_get_position, (MPI_File handle, MPI_Offset *position), (handle, position)) {
    struct file *file;
    TRY(file_find(handle, &file));
    *position = file->position;
    return MPI_SUCCESS;
}

SERVE(File_get_position_shared, (MPI_File handle, MPI_Offset *position), (handle, position)) {
    struct file *file;
    TRY(file_find(handle, &file));
    *position = file->shared_position;
    return MPI_SUCCESS;
}

SERVE(File_get_byte_offset, (MPI_File handle, MPI_Offset position, MPI_Offset *offset), (handle, position, offset)) {
    struct file *file;
    TRY(file_find(handle, &file));
    if (position < 0) return file_error(file, MPI_ERR_ARG, "the offset is negative");
    *offset = offset_of(file, position);
    return MPI_SUCCESS;
}

SERVE(File_get_type_extent, (MPI_File handle, MPI_Datatype type, MPI_Aint *extent), (handle, type, extent)) {
    struct file *file;
    TRY(file_find(handle, &file));
    return PMPI_Type_get_extent(type, &(MPI_Aint){0}, extent);
}

#if HAS_LARGE_COUNTS
SERVE(File_get_type_extent_c, (MPI_File handle, MPI_Datatype type, MPI_Count *extent), (handle, type, extent)) {
    struct file *file;
    TRY(file_find(handle, &file));
    return PMPI_Type_get_extent_c(type, &(MPI_Count){0}, extent);
}
#endif
