/* Reads and writes. Each rank moves its own bytes, in a collective call too. */
#include <stdlib.h>

#include "io.h"

static int check(const struct file *file, struct file_access access, struct piece *piece) {
    *piece = (struct piece){(void *)access.buffer, access.count, datatype_find(access.type)};
    if (access.count < 0) return file_error(file, MPI_ERR_COUNT, "the count is negative");
    if (!piece->type) return file_error(file, MPI_ERR_TYPE, "the datatype is null or not committed");
    if ((access.how & AT_OFFSET) && access.offset < 0) return file_error(file, MPI_ERR_ARG, "the offset is negative");
    if ((access.how & WRITES) && (file->mode & MPI_MODE_RDONLY))
        return file_error(file, MPI_ERR_READ_ONLY, "the file is open for reading only");
    if (!(access.how & WRITES) && (file->mode & MPI_MODE_WRONLY))
        return file_error(file, MPI_ERR_ACCESS, "the file is open for writing only");
    if (piece_bytes(*piece) == 0) return MPI_SUCCESS;
    if (!datatype_start(piece->type, piece->buffer)) return file_error(file, MPI_ERR_BUFFER, "the buffer is null");
    if (file->view.filetype->size == 0) return file_error(file, MPI_ERR_IO, "the view is empty");
    if (piece_bytes(*piece) % file->view.etype->size)
        return file_error(file, MPI_ERR_TYPE, "the data is no whole number of etypes");
    return MPI_SUCCESS;
}

/* Moves the shared pointer past every rank's `etypes`, and returns where this rank's begin. */
static MPI_Offset take_turn(struct file *file, MPI_Offset etypes) {
    MPI_Offset *all = layer_allocate(file->comm->size * sizeof *all), own = 0;
    coll_allgather_bytes(file->comm, &etypes, all, sizeof etypes);
    for (int rank = 0; rank < file->comm->size; rank++) {
        if (rank == file->comm->rank) own = file->shared_position;
        file->shared_position += all[rank];
    }
    free(all);
    return own;
}

/* A rank whose arguments are wrong still takes part, with nothing, so that the others go on. */
static int perform(struct file *file, struct file_access access, int64_t *bytes) {
    struct piece piece;
    int error = check(file, access, &piece);
    MPI_Offset etypes = error ? 0 : piece_bytes(piece) / file->view.etype->size, position = file->position;
    if (access.how & AT_OFFSET) position = access.offset;
    else if (access.how & IN_RANK_ORDER) position = take_turn(file, etypes);
    else file->position += etypes;

    int64_t place = position * file->view.etype->size;
    int64_t result = error ? 0 : (access.how & WRITES ? disk_write : disk_read)(&file->disk, &file->view, place, piece);
    *bytes = result < 0 ? 0 : result;
    /* The standard does not promise it, but programs read each other's bytes after a collective write. */
    if (access.how & TOGETHER) coll_barrier(file->comm);
    return error ?: file_check(file, file->disk.path, result);
}

static void report(MPI_Status *status, int64_t bytes) { status_set(status, MPI_ANY_SOURCE, MPI_ANY_TAG, bytes, false); }

int access_now(struct file_access access, MPI_Status *status) {
    struct file *file;
    int64_t bytes;
    TRY(file_find(access.handle, &file));
    int error = perform(file, access, &bytes);
    report(status, bytes);
    return error;
}

static int finish(void *bytes, MPI_Status *status) {
    report(status, (intptr_t)bytes);
    return MPI_SUCCESS;
}

int access_start(struct file_access access, MPI_Request *request) {
    struct file *file;
    int64_t bytes;
    TRY(file_find(access.handle, &file));
    if (!request) return file_error(file, MPI_ERR_ARG, "the request's address is null");
    *request = MPI_REQUEST_NULL;
    TRY(perform(file, access, &bytes));
    *request = request_make(file->comm, NULL, 0, finish, (void *)(intptr_t)bytes);
    return MPI_SUCCESS;
}

int access_begin(struct file_access access) {
    struct file *file;
    TRY(file_find(access.handle, &file));
    if (file->split_bytes >= 0) return file_error(file, MPI_ERR_IO, "another split collective has not ended");
    return perform(file, access, &file->split_bytes);
}

int access_end(MPI_File handle, MPI_Status *status) {
    struct file *file;
    TRY(file_find(handle, &file));
    if (file->split_bytes < 0) return file_error(file, MPI_ERR_IO, "no split collective has begun");
    report(status, file->split_bytes);
    file->split_bytes = -1;
    coll_barrier(file->comm);
    return MPI_SUCCESS;
}
