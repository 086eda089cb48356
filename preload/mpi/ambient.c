/* Tells the program's calls from those of the libraries beneath it, and logs their answers. */
#define _GNU_SOURCE
#include "ambient.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <string.h>

#include "layer.h"

/* These read clocks as often as their own timing has it, which a replay does not repeat. Most of their calls are made
 * inside the layer, but not those of their constructors, nor of Millpond's interface. */
static const char *const BENEATH[] = {
    "libmillpond", "libmpi.",     "libmpi_abi.", "libmpich.", "libopen-",    "libpmix",     "libmca_",
    "mca_",        "libhwloc.",   "libucs.",     "libucm.",   "libuct",      "libucp.",     "libucc.",
    "libfabric.",  "libibverbs.", "librdmacm.",  "libpsm",    "libjemalloc", "libtcmalloc", "libmimalloc",
};

struct segment {
    uintptr_t start, bytes;
    bool is_program;
};

#define SEGMENTS_MAX 8
#define PER_THREAD static __thread __attribute__((tls_model("initial-exec")))
/* Few libraries read clocks, so the loader is seldom asked. */
PER_THREAD struct segment segments[SEGMENTS_MAX];
PER_THREAD unsigned segments_found;
PER_THREAD volatile bool logging;

void *ambient_next(void **found, const char *name) {
    void *function = __atomic_load_n(found, __ATOMIC_RELAXED);
    if (function) return function;
    /* Before glibc 2.36, dlsym gives the oldest version of this one, which has another pthread_cond_t. */
    if (strcmp(name, "pthread_cond_timedwait") == 0) function = dlvsym(RTLD_NEXT, name, "GLIBC_2.3.2");
    if (!function) function = dlsym(RTLD_NEXT, name);
    __atomic_store_n(found, function, __ATOMIC_RELAXED);
    return function;
}

static bool is_beneath(const char *path) {
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    for (size_t i = 0; i < sizeof BENEATH / sizeof *BENEATH; i++)
        if (strncmp(name, BENEATH[i], strlen(BENEATH[i])) == 0) return true;
    return strstr(path, "millpond/_native") != NULL;
}

/* Widens the segment, which is at first one address, to the one that holds it. */
static int find_segment(struct dl_phdr_info *object, size_t size, void *wanted) {
    (void)size;
    struct segment *segment = wanted;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *header = &object->dlpi_phdr[i];
        uintptr_t start = object->dlpi_addr + header->p_vaddr;
        if (header->p_type == PT_LOAD && segment->start - start < header->p_memsz) {
            *segment = (struct segment){start, header->p_memsz, !is_beneath(object->dlpi_name)};
            return 1;
        }
    }
    return 0;
}

bool ambient_is_program(const void *caller) {
    if (logging || layer_inside) return false;
    for (int i = 0; i < SEGMENTS_MAX; i++)
        if ((uintptr_t)caller - segments[i].start < segments[i].bytes) return segments[i].is_program;
    /* Code in no object was compiled at run time, by the program. */
    struct segment found = {(uintptr_t)caller, 1, true};
    dl_iterate_phdr(find_segment, &found);
    segments[segments_found++ % SEGMENTS_MAX] = found;
    return found.is_program;
}

void ambient_log(enum ambient_kind kind, void *value, uint64_t bytes) {
    int error = errno;
    logging = true;
    replay_ambient(kind, value, bytes);
    logging = false;
    errno = error;
}

int64_t ambient_steady(enum ambient_kind kind, int64_t real, int64_t *lead) {
    int64_t offered = real + __atomic_load_n(lead, __ATOMIC_RELAXED), value = offered;
    ambient_log(kind, &value, sizeof value);
    if (value != offered) __atomic_store_n(lead, value > real ? value - real : 0, __ATOMIC_RELAXED);
    return value;
}
