/* The calls on a file as a whole. Rank 0 makes the change that a collective one asks for. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "io.h"

/* ROMIO lets a name say which of its drivers to use. */
static const char *without_driver(const char *name) {
    static const char *const drivers[] = {"ufs:", "nfs:", "lustre:", "gpfs:", "xfs:", "panfs:"};
    for (size_t i = 0; i < sizeof drivers / sizeof *drivers; i++)
        if (strncmp(name, drivers[i], strlen(drivers[i])) == 0) return name + strlen(drivers[i]);
    return name;
}

/* -1 for a mode that contradicts itself. */
static int flags_of(int mode) {
    int creation = mode & MPI_MODE_CREATE ? O_CREAT | (mode & MPI_MODE_EXCL ? O_EXCL : 0) : 0;
    switch (mode & (MPI_MODE_RDONLY | MPI_MODE_WRONLY | MPI_MODE_RDWR)) {
    case MPI_MODE_RDONLY: return mode & (MPI_MODE_CREATE | MPI_MODE_EXCL) ? -1 : O_RDONLY;
    case MPI_MODE_WRONLY: return O_WRONLY | creation;
    case MPI_MODE_RDWR: return mode & MPI_MODE_SEQUENTIAL ? -1 : O_RDWR | creation;
    default: return -1;
    }
}

static int64_t from_first(struct comm *comm, int64_t result) {
    coll_bcast_bytes(comm, &result, sizeof result, 0);
    return result;
}

/* The first rank's failure, or 0. It is a barrier too. */
static int64_t any_failure(struct comm *comm, int64_t result) {
    int64_t *results = layer_allocate(comm->size * sizeof *results), failure = 0;
    coll_allgather_bytes(comm, &result, results, sizeof result);
    for (int rank = comm->size - 1; rank >= 0; rank--)
        if (results[rank] < 0) failure = results[rank];
    free(results);
    return failure;
}

/* Returns where the pointers start. */
static int64_t open_together(struct comm *comm, struct disk_file *disk, const char *path, int mode) {
    int64_t start = 0;
    if (comm->rank == 0) {
        start = disk_open(disk, path, flags_of(mode));
        if (start == 0 && (mode & MPI_MODE_APPEND)) start = disk_size(disk);
    }
    start = from_first(comm, start);
    if (start < 0) return start;
    return any_failure(comm, comm->rank == 0 ? 0 : disk_open(disk, path, flags_of(mode) & O_ACCMODE)) ?: start;
}

SERVE(File_open, (MPI_Comm parent, const char *name, int mode, MPI_Info info, MPI_File *handle),
      (parent, name, mode, info, handle)) {
    (void)info;
    struct comm *comm;
    TRY(comm_find_intra(parent, &comm));
    if (!name || !handle) return file_error(NULL, MPI_ERR_ARG, "the name or the handle's address is null");
    *handle = MPI_FILE_NULL;
    if (flags_of(mode) < 0) return file_error(NULL, MPI_ERR_AMODE, "the access mode contradicts itself");
    struct disk_file disk = {0};
    int64_t start = open_together(comm, &disk, without_driver(name), mode);
    if (start < 0) {
        if (disk.path) disk_close(&disk);
        free(disk.path);
        return file_check(NULL, name, start);
    }
    struct datatype *byte = datatype_find(MPI_BYTE);
    struct file *file = layer_allocate(sizeof *file);
    *file = (struct file){comm_duplicate(comm), disk, mode, view_new(0, byte, byte), start, start, .split_bytes = -1};
    *handle = file_register(file);
    return MPI_SUCCESS;
}

SERVE(File_close, (MPI_File *handle), (handle)) {
    struct file *file;
    TRY(file_find(handle ? *handle : MPI_FILE_NULL, &file));
    int64_t result = any_failure(file->comm, disk_close(&file->disk));
    if (result == 0 && (file->mode & MPI_MODE_DELETE_ON_CLOSE))
        result = from_first(file->comm, file->comm->rank == 0 ? disk_delete(file->disk.path) : 0);
    int error = file_check(file, file->disk.path, result);
    file_unregister(file);
    view_free(&file->view);
    comm_release(file->comm);
    free(file->disk.path);
    free(file);
    *handle = MPI_FILE_NULL;
    return error;
}

SERVE(File_delete, (const char *name, MPI_Info info), (name, info)) {
    (void)info;
    if (!name) return file_error(NULL, MPI_ERR_ARG, "the name is null");
    return file_check(NULL, name, disk_delete(without_driver(name)));
}

static int change_size(MPI_File handle, MPI_Offset bytes, int64_t (*change)(struct disk_file *, int64_t)) {
    struct file *file;
    TRY(file_find(handle, &file));
    if (bytes < 0) return file_error(file, MPI_ERR_ARG, "the size is negative");
    if (file->mode & MPI_MODE_RDONLY) return file_error(file, MPI_ERR_READ_ONLY, "the file is open for reading only");
    /* Every rank's earlier accesses come before the change, and its later ones after. */
    coll_barrier(file->comm);
    int64_t result = from_first(file->comm, file->comm->rank == 0 ? change(&file->disk, bytes) : 0);
    return file_check(file, file->disk.path, result);
}

SERVE_AS(File_set_size, (MPI_File handle, MPI_Offset bytes), (handle, bytes), change_size(handle, bytes, disk_resize));
SERVE_AS(File_preallocate, (MPI_File handle, MPI_Offset bytes), (handle, bytes),
         change_size(handle, bytes, disk_allocate));

SERVE(File_get_size, (MPI_File handle, MPI_Offset *bytes), (handle, bytes)) {
    struct file *file;
    TRY(file_find(handle, &file));
    int64_t size = disk_size(&file->disk);
    if (size >= 0) *bytes = size;
    return file_check(file, file->disk.path, size);
}

SERVE(File_sync, (MPI_File handle), (handle)) {
    struct file *file;
    TRY(file_find(handle, &file));
    return file->mode & MPI_MODE_RDONLY ? MPI_SUCCESS : file_check(file, file->disk.path, disk_sync(&file->disk));
}

SERVE(File_get_amode, (MPI_File handle, int *mode), (handle, mode)) {
    struct file *file;
    TRY(file_find(handle, &file));
    *mode = file->mode;
    return MPI_SUCCESS;
}

SERVE(File_get_group, (MPI_File handle, MPI_Group *group), (handle, group)) {
    struct file *file;
    TRY(file_find(handle, &file));
    *group = comm_group(file->comm);
    return MPI_SUCCESS;
}

/* Hints may be ignored, and all are. */
SERVE(File_set_info, (MPI_File handle, MPI_Info info), (handle, info)) {
    (void)info;
    struct file *file;
    return file_find(handle, &file);
}

SERVE(File_get_info, (MPI_File handle, MPI_Info *info), (handle, info)) {
    struct file *file;
    TRY(file_find(handle, &file));
    return PMPI_Info_create(info);
}

SERVE(File_set_atomicity, (MPI_File handle, int atomic), (handle, atomic)) {
    struct file *file;
    TRY(file_find(handle, &file));
    if (atomic) layer_refuse(NULL, "a file in atomic mode");
    return MPI_SUCCESS;
}

SERVE(File_get_atomicity, (MPI_File handle, int *atomic), (handle, atomic)) {
    struct file *file;
    TRY(file_find(handle, &file));
    *atomic = false;
    return MPI_SUCCESS;
}

REFUSE(MPI_Register_datarep, "a data representation of the program's own");
REFUSE(MPI_Register_datarep_c, "a data representation of the program's own");
