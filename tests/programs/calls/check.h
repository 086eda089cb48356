/* Assertions for the programs that run both on a real directory and under the preload library. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) expect(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == 0)
#define FAILS(number, call) CHECK((long)(call) == -1 && errno == (number))
#define SCENARIO(name)                        \
    if (argc > 1 && !strcmp(argv[1], #name)) \
        return name(), 0;

static inline void expect(int condition, const char *text, int line)
{
    if (!condition) {
        fprintf(stderr, "line %d: %s (errno: %m)\n", line, text);
        _exit(99);
    }
}

/* The compiler cannot see through it, so a fortified build calls the checking forms. */
static inline int hidden(int value)
{
    volatile int copy = value;
    return copy;
}

static inline int create(const char *name, const char *text)
{
    int fd = open(name, O_RDWR | O_CREAT | O_TRUNC, 0644);
    CHECK(fd >= 0 && write(fd, text, strlen(text)) == (ssize_t)strlen(text));
    return fd;
}

static inline void put(const char *name, const char *text)
{
    OK(close(create(name, text)));
}

static inline int holds(const char *name, const char *text)
{
    char found[256];
    int fd = open(name, hidden(O_RDONLY));
    ssize_t count = read(fd, found, hidden(sizeof found));
    return !close(fd) && count == (ssize_t)strlen(text) && !memcmp(found, text, count);
}

static inline void reap(pid_t child)
{
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}
