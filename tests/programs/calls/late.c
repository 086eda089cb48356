/* A library that uses the store while the loader holds its lock, and again after `main` has returned. */
#include "check.h"

static FILE *file;

__attribute__((constructor)) static void begin(void)
{
    CHECK((file = fopen("late", "w")) && fputs("constructor, ", file) >= 0);
}

__attribute__((destructor)) static void end(void)
{
    CHECK(fputs("destructor", file) >= 0);
    create("later", "never closed");
}
