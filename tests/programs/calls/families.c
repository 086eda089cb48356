/* Calls that the buffer serves, a family to a scenario. None of them drains anything. */
#include "check.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <linux/fs.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <utime.h>

static void opening(void)
{
    char name[] = "tXXXXXX", suffixed[] = "tXXXXXX.dat";
    errno = EDOM;
    CHECK(creat("a", 0600) == 3 && write(3, "one", 3) == 3 && close(3) == 0 && errno == EDOM);
    CHECK(open(".", O_DIRECTORY) == 3 && openat(3, "a", hidden(O_RDONLY | O_CLOEXEC)) == 4);
    CHECK(fcntl(4, F_GETFD) == FD_CLOEXEC);
    FAILS(EEXIST, openat(3, "a", O_CREAT | O_EXCL, 0600));
    FAILS(ENOTDIR, open("a", O_DIRECTORY));
    FAILS(ENOTDIR, openat(4, "b", O_RDONLY));
    FAILS(ENOENT, open("none/a", O_CREAT, 0600));
    CHECK(mkstemp(name) == 5 && strcmp(name, "tXXXXXX") && write(5, "two", 3) == 3 && holds(name, "two"));
    CHECK(mkostemps(suffixed, 4, O_CLOEXEC) == 6 && strstr(suffixed, ".dat"));
    CHECK(fcntl(6, F_GETFD) == FD_CLOEXEC);
    OK(rename(name, "b") | remove(suffixed));
    OK(symlink("c", "link"));
    put("link", "through a link");
    CHECK(holds("c", "through a link") && syscall(SYS_openat, 3, "link", O_RDONLY) == 7);
    FAILS(ELOOP, open("link", O_NOFOLLOW));
}

static void transfers(void)
{
    char one[3], two[4];
    struct iovec out[] = {{"abc", 3}, {"defg", 4}}, in[] = {{one, 3}, {two, 4}};
    int fd = create("a", ""), copy = create("b", "");
    CHECK(writev(fd, out, 2) == 7 && pwritev(fd, out, 2, 7) == 7 && pwritev2(fd, out, 1, 0, RWF_APPEND) == 3);
    CHECK(preadv2(fd, in, 2, -1, 0) == 7 && !memcmp(two, "defg", 4) && readv(fd, in, 2) == 3);
    CHECK(pread(fd, two, hidden(4), 15) == 2 && !memcmp(two, "bc", 2));
    CHECK(lseek(fd, 2, SEEK_DATA) == 2 && lseek(fd, 2, SEEK_HOLE) == 17);
    FAILS(ENXIO, lseek(fd, 17, SEEK_DATA));
    FAILS(EINVAL, writev(fd, out, hidden(-1)));
    FAILS(EFAULT, write(fd, (void *)(long)hidden(0), 1));

    off_t at = 3;
    CHECK(copy_file_range(fd, &at, copy, NULL, 4, 0) == 4 && sendfile(copy, fd, &at, 99) == 10 && at == 17);
    CHECK(holds("b", "defgabcdefgabc") && lseek(copy, 0, SEEK_CUR) == 14);
    OK(posix_fallocate(fd, 0, 5) | fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, 99) | fallocate(fd, 0, 10, 10));
    CHECK(lseek(fd, 0, SEEK_END) == 20 && posix_fallocate(fd, 0, 0) == EINVAL);
    OK(ftruncate(fd, 5) | truncate("b", 2) | posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED));
    OK(fsync(fd) | fdatasync(fd) | sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE));

    char *map = mmap(NULL, 5, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    CHECK(map != MAP_FAILED && !strcmp(map, "abcde"));
    map[0] = '!';
    CHECK(holds("a", "abcde") && !madvise(map, 5, MADV_DONTNEED) && map[0] == 'a');
}

static void descriptors(void)
{
    int fd = create("a", "1"), count;
    CHECK(dup(fd) == 4 && dup2(fd, 9) == 9 && dup3(fd, 8, O_CLOEXEC) == 8 && fcntl(fd, F_DUPFD, 20) == 20);
    OK(close(fd));
    FAILS(EBADF, write(fd, "!", 1));
    CHECK(write(4, "2", 1) == 1 && write(9, "3", 1) == 1 && lseek(20, 1, SEEK_SET) == 1);
    CHECK(!ioctl(8, FIONREAD, &count) && count == 2 && !ioctl(8, FIONCLEX) && fcntl(8, F_GETFD) == 0);
    CHECK(!fcntl(4, F_SETFL, O_APPEND));
    CHECK((fcntl(9, F_GETFL) & (O_ACCMODE | O_APPEND)) == (O_RDWR | O_APPEND));
    CHECK(write(20, "4", 1) == 1 && !isatty(20) && errno == ENOTTY);
    FAILS(EBADF, dup2(4, -1));
    /* Millpond's own descriptors are out of reach. */
    OK(close_range(3, ~0U, 0));
    CHECK(create("b", "5") == 3 && holds("a", "1234"));
    closefrom(3);
    CHECK(pipe((int[2]){0}) == 0 && write(4, "x", 1) == 1 && holds("b", "5"));
}

static void attributes(void)
{
    struct stat by_name, by_fd, folder;
    struct statx extended;
    struct statfs system, folder_system;
    struct statvfs portable;
    char path[PATH_MAX];
    int fd = create("a", "12345");
    OK(stat("a", &by_name) | fstat(fd, &by_fd) | stat(".", &folder));
    CHECK(by_name.st_ino == by_fd.st_ino && by_name.st_dev == folder.st_dev && by_fd.st_size == 5);
    CHECK(S_ISREG(by_fd.st_mode) && by_fd.st_uid == geteuid() && by_fd.st_nlink == 1 && by_fd.st_blocks > 0);
    OK(fchmod(fd, 0640) | fchown(fd, geteuid(), -1) | lchown("a", -1, getegid()));
    OK(utime("a", &(struct utimbuf){1, 2}) | statx(fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS, &extended));
    CHECK(extended.stx_mode == (S_IFREG | 0640) && extended.stx_mtime.tv_sec == 2 && extended.stx_size == 5);
    FAILS(EACCES, faccessat(AT_FDCWD, "a", X_OK, AT_EACCESS));
    OK(close(fd) | fchmodat(AT_FDCWD, "a", 0750, 0) | eaccess("a", R_OK | W_OK | X_OK));
    OK(utimes("a", (struct timeval[]){{0, 0}, {3, 4}}));
    OK(utimensat(AT_FDCWD, "a", (struct timespec[]){{5, 0}, {0, UTIME_OMIT}}, 0));
    OK(syscall(SYS_statx, AT_FDCWD, "a", 0, STATX_BASIC_STATS, &extended));
    CHECK(extended.stx_mode == (S_IFREG | 0750) && extended.stx_mtime.tv_nsec == 4000);

    int (*old_stat)(int, const char *, struct stat *) = dlsym(RTLD_DEFAULT, "__xstat");
    CHECK(old_stat && !old_stat(0, "a", &by_name) && by_name.st_mtime == 3);
    CHECK(!statfs("a", &system) && !statfs(".", &folder_system) && system.f_type == folder_system.f_type);
    CHECK(!fstatvfs(open("a", O_RDONLY), &portable) && portable.f_namemax == 255);
    CHECK(pathconf("a", _PC_NAME_MAX) == 255);
    CHECK(!symlink("a", "link") && !lstat("link", &by_name) && S_ISLNK(by_name.st_mode));
    CHECK(realpath("link", path) && !strcmp(strrchr(path, '/'), "/a"));
    CHECK(!strcmp(realpath("./a", NULL), path));
    FAILS(EINVAL, readlink("a", path, hidden(9)));
    CHECK(getxattr("a", "user.none", path, 9) == -1 && errno != ENOENT && listxattr("a", path, 99) >= 0);
}

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static int count_entries(DIR *folder)
{
    int count = 0;
    while (readdir(folder))
        count++;
    return count;
}

static void folders(void)
{
    struct dirent **entries;
    glob_t found;
    char records[48];
    OK(mkdir("d", 0755) | mkdir("d/sub", 0755));
    put("d/b.dat", "b"), put("d/a.dat", "a"), put("d/gone", "c"), put("d/sub/c.dat", "c");
    OK(unlinkat(AT_FDCWD, "d/gone", 0));
    CHECK(scandir("d", &entries, is_visible, alphasort) == 3 && !strcmp(entries[1]->d_name, "b.dat"));
    CHECK(entries[0]->d_type == DT_REG && entries[2]->d_type == DT_DIR);
    CHECK(!glob("*/*.dat", 0, NULL, &found) && !glob("d/*/c.dat", GLOB_APPEND, NULL, &found));
    CHECK(found.gl_pathc == 3 && !strcmp(found.gl_pathv[0], "d/a.dat"));

    DIR *folder = fdopendir(open("d", O_RDONLY));
    CHECK(readdir(folder) && readdir(folder));
    long place = telldir(folder);
    CHECK(count_entries(folder) == 3);
    seekdir(folder, place);
    CHECK(count_entries(folder) == 3);
    put("d/new", "n");
    rewinddir(folder);
    CHECK(count_entries(folder) == 6 && !closedir(folder));

    int fd = open("d", O_RDONLY), count = 0;
    for (ssize_t size; (size = getdents64(fd, records, sizeof records)) > 0;)
        for (unsigned short at = 0, length; at < size; at += length, count++)
            memcpy(&length, records + at + 16, sizeof length);
    CHECK(count == 6 && !opendir("d/new") && errno == ENOTDIR);
    FAILS(ENOTEMPTY, rmdir("d/sub"));
    FAILS(EEXIST, mkdir("d/new", 0755));
    FAILS(EEXIST, mkfifo("d/new", 0644));
    FAILS(EEXIST, renameat2(fd, "new", fd, "a.dat", RENAME_NOREPLACE));
    CHECK(!renameat(fd, "new", fd, "sub/moved") && !chdir("/") && !fchdir(fd) && holds("sub/moved", "n"));
}

static void streams(void)
{
    char line[32];
    struct stat status;
    FILE *file = fopen("a", "w+e");
    CHECK(file && fileno(file) == 3 && fcntl(3, F_GETFD) == FD_CLOEXEC);
    for (int number = 0; number < 100000; number++)
        CHECK(fprintf(file, "%06d\n", number) == 7);
    CHECK(ftell(file) == 700000 && !fflush(file) && !fstat(3, &status) && status.st_size == 700000);
    CHECK(!fseek(file, 7 * 54321, SEEK_SET) && fgets(line, hidden(32), file) && !strcmp(line, "054321\n"));
    CHECK(!fseek(file, 0, SEEK_CUR) && fputs("six ch", file) >= 0 && !fseek(file, -6, SEEK_CUR));
    CHECK(fscanf(file, "%s", line) == 1 && !strcmp(line, "six") && !fclose(file));
    FAILS(EBADF, close(3));

    CHECK(!fopen("a", "wx") && errno == EEXIST && !fopen("none", "r") && errno == ENOENT);
    CHECK(!fdopen(open("a", O_RDONLY), "w") && errno == EINVAL);
    file = fdopen(create("b", "one "), "a");
    CHECK(file && ftell(file) == 4 && fputs("two", file) >= 0 && !fclose(file) && holds("b", "one two"));
    CHECK(fputs("flushed at exit", fopen("c", "w")) >= 0);
}

static int shared;

static void *write_lines(void *number)
{
    char name[] = {'0' + (long)number, 0};
    for (int round = 0; round < 20; round++) {
        CHECK(write(shared, "a whole line\n", 13) == 13);
        put(name, name);
        CHECK(holds(name, name));
    }
    return NULL;
}

static void *wait_for_input(void *fd)
{
    char byte;
    return (void *)read(*(int *)fd, &byte, 1);
}

static void threads(void)
{
    pthread_t threads[4];
    int ends[2];
    void *result;
    shared = create("shared", "");
    for (long number = 0; number < 4; number++)
        OK(pthread_create(&threads[number], NULL, write_lines, (void *)number));
    for (int number = 0; number < 4; number++)
        OK(pthread_join(threads[number], NULL));
    OK(pipe(ends) | pthread_create(threads, NULL, wait_for_input, ends));
    CHECK(!pthread_cancel(threads[0]) && !pthread_join(threads[0], &result) && result == PTHREAD_CANCELED);
}

int main(int argc, char **argv)
{
    SCENARIO(opening) SCENARIO(transfers) SCENARIO(descriptors) SCENARIO(attributes)
    SCENARIO(folders) SCENARIO(streams) SCENARIO(threads)
    return 2;
}
