/* The handles of open files, and their errors. A handle is the address of the layer's own file: in every MPI it is a
 * pointer, which the Fortran bindings convert by calls that can be served. */
#include <errno.h>
#include <string.h>

#include "io.h"

static struct table by_handle = TABLE_EMPTY, by_number = TABLE_EMPTY;
/* The handler of MPI_FILE_NULL, which new files inherit. */
static MPI_Errhandler default_handler = MPI_ERRORS_RETURN;

/* MPI_FILE_NULL in Fortran, in Open MPI and in MPICH. */
#define NULL_NUMBER 0

MPI_File file_register(struct file *file) {
    file->handler = default_handler;
    file->number = NULL_NUMBER + 1;
    while (table_find(&by_number, file->number)) file->number++;
    table_put(&by_number, file->number, file);
    table_put(&by_handle, (uintptr_t)file, file);
    return (MPI_File)file;
}

void file_unregister(struct file *file) {
    table_remove(&by_number, file->number);
    table_remove(&by_handle, (uintptr_t)file);
}

int file_find(MPI_File handle, struct file **file) {
    *file = table_find(&by_handle, (uintptr_t)handle);
    if (*file) return MPI_SUCCESS;
    file_error(NULL, MPI_ERR_FILE, "the file is null, closed or invalid");
    return MPI_ERR_FILE;
}

static MPI_Fint number_of(MPI_File handle) {
    const struct file *file = table_find(&by_handle, (uintptr_t)handle);
    return file ? file->number : NULL_NUMBER;
}

static MPI_File handle_of(MPI_Fint number) { return (MPI_File)table_find(&by_number, number) ?: MPI_FILE_NULL; }

EXPORT MPI_Fint MPI_File_c2f(MPI_File handle) { return number_of(handle); }
EXPORT_PROFILED(File_c2f);
EXPORT MPI_File MPI_File_f2c(MPI_Fint number) { return handle_of(number); }
EXPORT_PROFILED(File_f2c);
#if MPI_VERSION >= 5
EXPORT int MPI_File_toint(MPI_File handle) { return number_of(handle); }
EXPORT_PROFILED(File_toint);
EXPORT MPI_File MPI_File_fromint(int number) { return handle_of(number); }
EXPORT_PROFILED(File_fromint);
#endif

static bool is_fatal(const struct file *file) { return (file ? file->handler : default_handler) != MPI_ERRORS_RETURN; }

int file_error(const struct file *file, int code, const char *text) {
    if (is_fatal(file))
        layer_stop("%s%s%s, and the error handler is fatal", file ? file->disk.path : "", file ? ": " : "", text);
    return code;
}

int file_check(const struct file *file, const char *path, int64_t result) {
    if (result >= 0) return MPI_SUCCESS;
    if (is_fatal(file)) layer_stop("%s: %s, and the error handler is fatal", path, strerror(-result));
    switch (-result) {
    case ENOENT: return MPI_ERR_NO_SUCH_FILE;
    case EEXIST: return MPI_ERR_FILE_EXISTS;
    case EACCES:
    case EPERM: return MPI_ERR_ACCESS;
    case EROFS: return MPI_ERR_READ_ONLY;
    case ENOSPC: return MPI_ERR_NO_SPACE;
    case EDQUOT: return MPI_ERR_QUOTA;
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG:
    case ENOTDIR: return MPI_ERR_BAD_FILE;
    default: return MPI_ERR_IO;
    }
}

static int find_or_default(MPI_File handle, struct file **file) {
    *file = NULL;
    return handle == MPI_FILE_NULL ? MPI_SUCCESS : file_find(handle, file);
}

SERVE(File_set_errhandler, (MPI_File handle, MPI_Errhandler handler), (handle, handler)) {
    struct file *file;
    TRY(find_or_default(handle, &file));
    bool predefined = handler == MPI_ERRORS_RETURN || handler == MPI_ERRORS_ARE_FATAL;
#ifdef MPI_ERRORS_ABORT
    predefined |= handler == MPI_ERRORS_ABORT;
#endif
    if (handler == MPI_ERRHANDLER_NULL) return file_error(file, MPI_ERR_ARG, "the error handler is null");
    /* Only the real MPI knows the function, and it has no file to call it with. */
    if (!predefined) layer_refuse(NULL, "an error handler of the program's own on a file");
    *(file ? &file->handler : &default_handler) = handler;
    return MPI_SUCCESS;
}

SERVE(File_get_errhandler, (MPI_File handle, MPI_Errhandler *handler), (handle, handler)) {
    struct file *file;
    TRY(find_or_default(handle, &file));
    /* The program will free it, so it must come with a reference that the real MPI has counted. */
    PMPI_Comm_set_errhandler(comm_private, file ? file->handler : default_handler);
    PMPI_Comm_get_errhandler(comm_private, handler);
    return PMPI_Comm_set_errhandler(comm_private, MPI_ERRORS_RETURN);
}

SERVE(File_call_errhandler, (MPI_File handle, int code), (handle, code)) {
    struct file *file;
    TRY(find_or_default(handle, &file));
    file_error(file, code, "the program raised an error");
    return MPI_SUCCESS;
}
