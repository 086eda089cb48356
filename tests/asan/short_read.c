/* Says that a buffer has a byte more than it has. */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    int fd = open("a", O_RDWR | O_CREAT, 0644);
    (void)argv;
    return write(fd, "123456789", 9) != 9 || pread(fd, malloc(7 + argc), 9, 0) != 9;
}
