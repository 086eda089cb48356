/* Assertions for the C tests. Each program runs the scenario that its first argument names. */
#ifndef CHECK_H
#define CHECK_H

#define _POSIX_C_SOURCE 200809L
#include <millpond.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check_that(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == MILLPOND_OK)
/* The call gives MILLPOND_ERR_<status>, and a message that holds `words`. */
#define FAILS(status, words, call) \
    check_that((call) == MILLPOND_ERR_##status && strstr(millpond_last_error(), words), #call, \
               __FILE__, __LINE__)
#define AXES(...) ((int64_t[]){__VA_ARGS__})
#define SCENARIO(name)                \
    if (!strcmp(argv[1], #name)) {    \
        name();                       \
        return 0;                     \
    }

static inline void check_that(int condition, const char *text, const char *file, int line)
{
    if (!condition) {
        fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, text, millpond_last_error());
        exit(1);
    }
}

/* Commits, waits for the outcome, and closes the writer. */
static inline void complete(millpond_writer *writer)
{
    OK(millpond_commit(writer));
    OK(millpond_wait(writer, MILLPOND_COMMITTED, MILLPOND_NO_TIMEOUT));
    OK(millpond_writer_close(writer));
}

static inline int has_steps(millpond_stream *stream, int64_t count, const int64_t *expected)
{
    int64_t *numbers, found;
    OK(millpond_steps(stream, &numbers, &found));
    int same = found == count && (!count || !memcmp(numbers, expected, count * sizeof *numbers));
    free(numbers);
    return same;
}

#endif
