/* Which calls on files are logged: those of the rank's program, on paths that a job may change. */
#include "files.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#define COUNT(array) (sizeof array / sizeof *array)
/* Ranks begin at different times, and a file server has a clock of its own. */
#define EPOCH_SLACK_SECONDS 2

static const char *const SYSTEM[] = {
    "/dev/", "/proc/", "/sys/", "/etc/", "/lib/", "/lib64/", "/bin/", "/usr/bin/", "/usr/lib/", "/usr/lib64/",
    "/usr/share/", "/usr/local/lib/",
};
/* What a cache holds differs from life to life. */
static const char *const FOREIGN[] = {"/.millpond", "/__pycache__"};
/* Programs look at thousands of these as they start. */
static const char *const INSTALLED[] = {"/site-packages", "/dist-packages", "/lib/python"};
static const char *const CODE[] = {".py", ".pyc", ".so"};

_Thread_local bool files_inside;
int64_t files_epoch;
/* The process that is the rank or may become it, or 0. */
static pid_t owner;
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static int errno_before;

static int links_mpi(struct dl_phdr_info *object, size_t size, void *unused) {
    (void)size, (void)unused;
    if (strstr(object->dlpi_name, "libmillpond") || strstr(object->dlpi_name, "libmpi")) return false;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        if (object->dlpi_phdr[i].p_type != PT_DYNAMIC) continue;
        const ElfW(Dyn) *entries = (const void *)(object->dlpi_addr + object->dlpi_phdr[i].p_vaddr);
        uintptr_t names = 0;
        for (const ElfW(Dyn) *entry = entries; entry->d_tag != DT_NULL; entry++)
            if (entry->d_tag == DT_STRTAB) names = entry->d_un.d_ptr;
        /* The loader leaves a read-only table as it is. */
        if (names < object->dlpi_addr) names += object->dlpi_addr;
        for (const ElfW(Dyn) *entry = entries; entry->d_tag != DT_NULL; entry++)
            if (entry->d_tag == DT_NEEDED && strstr((const char *)names + entry->d_un.d_val, "libmpi")) return true;
    }
    return false;
}

static void at_exit(int status, void *unused) {
    (void)status, (void)unused;
    streams_flush();
}

/* The layer is in every process of a rank's script. Shells and their tools are left alone. */
__attribute__((constructor)) static void at_load(void) {
    files_epoch = ambient_real_ns(CLOCK_REALTIME) / NS_PER_SECOND - EPOCH_SLACK_SECONDS;
    if (dl_iterate_phdr(links_mpi, NULL) || dlsym(RTLD_DEFAULT, "Py_IsInitialized")) owner = getpid();
    dlerror();
    /* This runs after all destructors, and before the library of --posix closes its files. */
    on_exit(at_exit, NULL);
}

void files_start(void) {
    owner = getpid();
    LOOK(key_of(DEED_BEGIN, 0, 0), &files_epoch, sizeof files_epoch, 0);
    replay_on_checkpoints(&files_hooks);
}

bool files_is_owner(void) { return getpid() == owner; }

bool files_name(int folder, const char *path, struct name *name) {
    char *text = name->text, link[32];
    if (!path || !*path) return false;
    ssize_t end = 0;
    if (*path != '/' && folder == AT_FDCWD) {
        end = getcwd(text, PATH_MAX) ? (ssize_t)strlen(text) : -1;
    } else if (*path != '/') {
        snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
        end = readlink(link, text, PATH_MAX - 1);
    }
    if (end < 0 || (end > 0 && *text != '/') || end + strlen(path) + 2 > PATH_MAX) return false;
    if (end == 1) end = 0;
    for (size_t length;; path += length + 1) {
        length = strcspn(path, "/");
        bool is_last = !path[length];
        if (is_last || length > (*path == '.')) {
            text[end++] = '/';
            end = (char *)mempcpy(text + end, path, length) - text;
        }
        if (is_last) break;
    }
    text[end] = 0;
    return true;
}

static bool is_in_scope(const char *path, enum access access) {
    for (size_t i = 0; i < COUNT(SYSTEM); i++)
        if (strncmp(path, SYSTEM[i], strlen(SYSTEM[i])) == 0) return false;
    for (size_t i = 0; i < COUNT(FOREIGN); i++)
        if (strstr(path, FOREIGN[i])) return false;
    if (access == CHANGES) return true;
    for (size_t i = 0; i < COUNT(INSTALLED); i++)
        if (strstr(path, INSTALLED[i])) return false;
    for (size_t i = 0; i < COUNT(CODE); i++)
        if (strcmp(strrchr(path, '.') ?: "", CODE[i]) == 0) return false;
    return true;
}

bool files_enter_at(int folder, const char *path, enum access access, const void *caller, struct name *name) {
    if (!owner || files_inside || !ambient_is_program(caller) || !files_is_owner()) return false;
    if (!files_name(folder, path, name) || !is_in_scope(name->text, access)) return false;
    enum replay_caller who = replay_caller();
    if (who == REPLAY_OTHER_THREAD && access == CHANGES && replay_may_repeat())
        files_refuse(name->text, "a thread other than the first changes it");
    if (who == REPLAY_PROGRAM) files_enter();
    return who == REPLAY_PROGRAM;
}

void files_enter(void) {
    files_inside = true;
    pthread_mutex_lock(&turn);
    errno_before = errno;
}

int64_t files_leave(int64_t result) {
    errno = result < 0 ? -result : errno_before;
    pthread_mutex_unlock(&turn);
    files_inside = false;
    return result < 0 ? -1 : result;
}

void files_refuse(const char *path, const char *why) {
    files_inside = true;
    layer_stop("the replay cannot go on with %s: %s. The file is left as it is; run the job again",
               path ?: "a file that it has removed", why);
}
