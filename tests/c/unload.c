/* Unloads the library while its embedded server runs. */
#include <dlfcn.h>
#include <millpond.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    int (*open_group)(const char *, const char *, int64_t, int64_t, const char *, millpond_store **);
    int (*close_store)(millpond_store *);
    millpond_store *store;
    void *library = dlopen(argv[argc - 1], RTLD_NOW);
    if (!library)
        return fputs(dlerror(), stderr), 1;
    *(void **)&open_group = dlsym(library, "millpond_open_group");
    *(void **)&close_store = dlsym(library, "millpond_close");
    return open_group("out", "sim", 0, 1, NULL, &store) || dlclose(library) || close_store(store);
}
