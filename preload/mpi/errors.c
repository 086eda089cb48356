/* Errors that the program may handle, and those that end the job. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "layer.h"

enum { TEXT_BYTES_MAX = 512 };

static _Noreturn void stop(int status, const char *call, const char *text) {
    char message[2 * TEXT_BYTES_MAX];
    snprintf(message, sizeof message, "%s%s%s", call ? call : "", call ? ": " : "", text);
    /* What the program printed last often says why. */
    fflush(stdout);
    replay_stop(status, message);
}

static const char *current_call(void) { return layer_inside ? layer_call : NULL; }

void layer_stop(const char *format, ...) {
    char text[TEXT_BYTES_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    stop(EXIT_FAILURE, current_call(), text);
}

void layer_refuse(const char *call, const char *what) {
    char text[TEXT_BYTES_MAX];
    snprintf(text, sizeof text, "%s cannot be replayed: avoid this call, or run without --log-messages", what);
    stop(EXIT_FAILURE, call ? call : current_call(), text);
}

void *layer_allocate(size_t bytes) {
    void *memory = malloc(bytes ? bytes : 1);
    if (!memory) layer_stop("no memory for %zu bytes", bytes);
    return memory;
}

/* The real MPI would end only this process, which the supervisor would then start again. */
static bool is_fatal(MPI_Comm handle) {
    MPI_Errhandler handler;
    PMPI_Comm_get_errhandler(handle, &handler);
    bool fatal = handler == MPI_ERRORS_ARE_FATAL;
#ifdef MPI_ERRORS_ABORT
    fatal |= handler == MPI_ERRORS_ABORT;
#endif
    PMPI_Errhandler_free(&handler);
    return fatal;
}

int layer_error(const struct comm *comm, int code, const char *format, ...) {
    MPI_Comm handle = comm ? comm->handle : MPI_COMM_WORLD;
    if (is_fatal(handle)) {
        char text[TEXT_BYTES_MAX], meaning[MPI_MAX_ERROR_STRING] = "";
        int length;
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(text, sizeof text, format, arguments);
        va_end(arguments);
        PMPI_Error_string(code, meaning, &length);
        layer_stop("%s (%s), and the error handler is fatal", text, meaning);
    }
    const char *call = layer_step_out();
    REAL(Comm_call_errhandler)(handle, code);
    layer_step_in(call);
    return code;
}

SERVE(Comm_call_errhandler, (MPI_Comm handle, int code), (handle, code)) {
    struct comm *comm;
    TRY(comm_find(handle, &comm));
    layer_error(comm, code, "the program raised error %d", code);
    return MPI_SUCCESS;
}

/* Not guarded: any thread may end the job at any time. */
EXPORT int MPI_Abort(MPI_Comm handle, int code) {
    (void)handle;
    char text[64];
    snprintf(text, sizeof text, "the program ended the job with code %d", code);
    stop(code, "MPI_Abort", text);
}
EXPORT_PROFILED(Abort);
