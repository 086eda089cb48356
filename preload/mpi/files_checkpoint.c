/* Files that are open across a checkpoint. A rank that jumps there goes on with them where they stood. */
#include "files.h"

#include <dlfcn.h>

/* Each is followed by its path. */
struct saved {
    struct standing at;
    uint32_t path_bytes;
};

static void flush(void) {
    if (!handles) return;
    /* With no unit, this is Fortran's FLUSH of them all. */
    void (*flush_units)(int *) = dlsym(RTLD_DEFAULT, "_gfortran_flush_i4");
    if (flush_units) flush_units(NULL);
    else dlerror();
    streams_flush();
    fflush(stdout);
}

static const void *save(uint64_t *bytes) {
    static char *lent;
    files_enter();
    *bytes = 0;
    for (struct handle *handle = handles; handle; handle = handle->next)
        *bytes += sizeof(struct saved) + (handle->path ? strlen(handle->path) + 1 : 0);
    free(lent);
    char *end = lent = layer_allocate(*bytes);
    for (struct handle *handle = handles; handle; handle = handle->next) {
        if (handle->is_stale) continue;
        struct saved saved = {handle->at, handle->path ? strlen(handle->path) + 1 : 0};
        saved.at.position = handle_position(handle);
        end = mempcpy(end, &saved, sizeof saved);
        if (handle->path) end = stpcpy(end, handle->path) + 1;
    }
    *bytes = end - lent;
    files_leave(0);
    return lent;
}

static void load_one(struct standing at, const char *path) {
    struct handle *handle = handles;
    while (handle && handle->at.id != at.id) handle = handle->next;
    if (!handle) handle = handle_make((struct standing){0}, NULL);
    handle->is_displaced = handle_position(handle) != at.position;
    if (handle->is_real) lseek(handle_descriptor(handle), at.position, SEEK_SET);
    free(handle->path);
    handle->path = path ? strdup(path) : NULL;
    handle->at = at;
    handle->has_jumped = true;
    handle->is_stale = false;
}

static void load(const void *data, uint64_t bytes) {
    files_enter();
    for (struct handle *handle = handles; handle; handle = handle->next) handle->is_stale = true;
    struct saved saved;
    for (const char *at = data; bytes && at < (const char *)data + bytes; at += sizeof saved + saved.path_bytes) {
        memcpy(&saved, at, sizeof saved);
        load_one(saved.at, saved.path_bytes ? at + sizeof saved : NULL);
    }
    files_leave(0);
}

const struct replay_hooks files_hooks = {flush, save, load};
