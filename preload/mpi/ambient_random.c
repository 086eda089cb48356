/* The calls that give randomness. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

#include "ambient.h"

void ambient_log_random(void *buffer, uint64_t capacity, int64_t *bytes) {
    ambient_log(AMBIENT_RANDOM, bytes, sizeof *bytes);
    if (*bytes > 0) ambient_log(AMBIENT_RANDOM, buffer, (uint64_t)*bytes < capacity ? (uint64_t)*bytes : capacity);
}

static uint32_t logged_number(uint32_t number, bool by_program) {
    if (by_program) ambient_log(AMBIENT_RANDOM, &number, sizeof number);
    return number;
}

#if __GLIBC_PREREQ(2, 25)
INTERPOSE(ssize_t, getrandom, void *buffer, size_t capacity, unsigned flags) {
    int64_t bytes = NEXT(getrandom)(buffer, capacity, flags);
    if (bytes > 0 && BY_PROGRAM()) ambient_log_random(buffer, capacity, &bytes);
    return bytes;
}

INTERPOSE(int, getentropy, void *buffer, size_t bytes) {
    int result = NEXT(getentropy)(buffer, bytes);
    if (result == 0 && bytes > 0 && BY_PROGRAM()) ambient_log(AMBIENT_RANDOM, buffer, bytes);
    return result;
}
#endif

#if __GLIBC_PREREQ(2, 36)
INTERPOSE(uint32_t, arc4random, void) {
    return logged_number(NEXT(arc4random)(), BY_PROGRAM());
}

INTERPOSE(uint32_t, arc4random_uniform, uint32_t bound) {
    return logged_number(NEXT(arc4random_uniform)(bound), BY_PROGRAM());
}

INTERPOSE(void, arc4random_buf, void *buffer, size_t bytes) {
    NEXT(arc4random_buf)(buffer, bytes);
    if (bytes > 0 && BY_PROGRAM()) ambient_log(AMBIENT_RANDOM, buffer, bytes);
}
#endif

/* libstdc++'s std::random_device, which asks the processor itself where it can. The hidden definition is of no use:
 * it may log again through getentropy, and is not found at all in a library that came with a Python module. */
INTERPOSE(unsigned, _ZNSt13random_device9_M_getvalEv, void *device) {
    (void)device;
    uint32_t number = 0;
    syscall(SYS_getrandom, &number, sizeof number, 0);
    return logged_number(number, BY_PROGRAM());
}
