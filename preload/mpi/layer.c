/* Who is inside the layer, and the way to the real MPI. */
#define _GNU_SOURCE
#include "layer.h"

#include <dlfcn.h>

bool layer_running;
const char *_Atomic layer_call;
_Thread_local bool layer_inside;

void *layer_real(const char *symbol) {
    void *function = dlsym(RTLD_NEXT, symbol);
    if (!function) layer_stop("the MPI library has no %s: was the layer built for another MPI?", symbol);
    return function;
}

void layer_collide(const char *call, const char *other) {
    layer_stop("%s was called while another thread was in %s. Concurrent threads in MPI cannot be replayed: "
               "let one thread call at a time, or run without --log-messages", call, other);
}
