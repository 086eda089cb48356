/* MPI-IO over plain system calls. The real MPI takes no part, since a replay must be able to go through a file's
 * whole life without touching it: survivors may have rewritten, renamed or deleted it since. */
#ifndef MILLPOND_IO_H
#define MILLPOND_IO_H

#include "coll.h"

#pragma GCC visibility push(hidden)

/* ---- Where a datatype's bytes lie (io_runs.c) ---- */

struct run {
    int64_t offset, bytes;
    /* The bytes of all earlier runs. */
    int64_t before;
};

struct runs {
    struct run *at;
    size_t count, capacity;
};

/* In the order of packing. The caller frees `at`. */
struct runs runs_of(MPI_Datatype type);

/* ---- Views (io_view.c) ---- */

/* A view shows a file as one row of bytes. A `place` counts bytes of that row, an `offset` those of the file. */
struct view {
    int64_t start;
    struct datatype *etype, *filetype;
    struct runs runs;
};

/* Holds both datatypes, until view_free. */
struct view view_new(int64_t start, struct datatype *etype, struct datatype *filetype);
void view_free(struct view *view);
/* The offset of `place`. Shortens `*bytes` to what follows it without a gap. */
int64_t view_offset(const struct view *view, int64_t place, uint64_t *bytes);
/* How many of the view's bytes come before `offset`. */
int64_t view_place(const struct view *view, int64_t offset);

/* ---- Logged system calls (io_disk.c) ---- */

/* Each call here is made once, and answered from the log in a replay. It returns a negated errno if it fails. */
struct disk_file {
    /* Absolute, since the file is opened again by the first call after a replay. */
    char *path;
    int flags;
    /* -1 until then. */
    int fd;
    /* Whether written bytes wait for a server, and would be lost with this process or its node. */
    bool is_fragile;
};

/* `flags` may hold O_CREAT and O_EXCL. Whatever the result, the caller closes the file and frees `path`. */
int64_t disk_open(struct disk_file *file, const char *path, int flags);
int64_t disk_close(struct disk_file *file);
int64_t disk_delete(const char *path);
int64_t disk_size(struct disk_file *file);
int64_t disk_resize(struct disk_file *file, int64_t bytes);
int64_t disk_allocate(struct disk_file *file, int64_t bytes);
int64_t disk_sync(struct disk_file *file);
/* These two return the bytes moved, which are fewer only at the end of the file. */
int64_t disk_write(struct disk_file *file, const struct view *view, int64_t place, struct piece piece);
int64_t disk_read(struct disk_file *file, const struct view *view, int64_t place, struct piece piece);

/* ---- Handles and errors (io_handles.c) ---- */

struct file {
    struct comm *comm;
    struct disk_file disk;
    int mode;
    struct view view;
    /* In etypes. Only collective calls move the shared one, so each rank keeps its own copy. */
    MPI_Offset position, shared_position;
    /* What a split collective has moved, or -1 outside one. */
    int64_t split_bytes;
    MPI_Errhandler handler;
    MPI_Fint number;
};

/* Gives `file` its number and the default error handler. */
MPI_File file_register(struct file *file);
void file_unregister(struct file *file);
/* Raises MPI_ERR_FILE for a handle that is no open file. */
int file_find(MPI_File handle, struct file **file);
/* Raises the class `code` through the handler of `file`, or the default one if that is NULL. */
__attribute__((cold)) int file_error(const struct file *file, int code, const char *text);
/* The same for what a disk call on `path` returned, if that is a failure. */
int file_check(const struct file *file, const char *path, int64_t result);

/* ---- Reading and writing (io_access.c) ---- */

enum access {
    READS = 0,
    WRITES = 1,
    /* Where, if not at the individual pointer. */
    AT_OFFSET = 2,
    IN_RANK_ORDER = 4,
    /* Ends with a barrier. */
    TOGETHER = 8,
};

struct file_access {
    MPI_File handle;
    enum access how;
    MPI_Offset offset;
    const void *buffer;
    MPI_Count count;
    MPI_Datatype type;
};

int access_now(struct file_access access, MPI_Status *status);
/* These two finish the access too before they return. */
int access_start(struct file_access access, MPI_Request *request);
int access_begin(struct file_access access);
int access_end(MPI_File handle, MPI_Status *status);

#pragma GCC visibility pop

#endif
