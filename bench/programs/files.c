/* Plain write, to a file for each rank: a new one each step, or over one of two in turn ("overwrite"). */
#include "ranks.h"

static const char *file_in_use(int step) { return file_of(is_mode("overwrite") ? step % 2 : step); }

static void save(const double *array, int step)
{
    int fd = open(file_in_use(step), O_WRONLY | O_CREAT, 0600);
    SYSTEM(fd >= 0);
    write_all(fd, array);
    SYSTEM(close(fd) == 0);
}

static void check(double *array, int step)
{
    int fd = open(file_in_use(step), O_RDONLY);
    SYSTEM(fd >= 0);
    read_all(fd, array);
    close(fd);
    verify(array, ELEMENTS, step);
    if (!is_mode("overwrite"))
        SYSTEM(unlink(file_of(step)) == 0);
}

int main(int argc, char **argv)
{
    begin(argc, argv);
    run_peer(save, check);
}
