/* Calls that the buffer cannot serve. Each scenario finds "one " in "a", open as `fd`, and adds "two". */
#include "check.h"

#include <aio.h>
#include <ftw.h>
#include <linux/fs.h>
#include <poll.h>
#include <spawn.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <wchar.h>

#define SHELL(script) (char *[]){"sh", "-c", script, NULL}

static int fd;

static void add(int to, const char *text)
{
    CHECK(write(to, text, strlen(text)) == (ssize_t)strlen(text));
}

static void shared_map(void)
{
    add(fd, "???");
    char *map = mmap(NULL, 7, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(map != MAP_FAILED && !close(fd));
    /* The mapping outlives its descriptor, and a new one must meet it. */
    fd = open("a", O_WRONLY | O_APPEND);
    memcpy(map + 4, "two", 3);
    CHECK(holds("a", "one two"));
}

static void other_descriptors(void)
{
    int twin = dup(fd), reader = open("a", O_RDONLY | O_CLOEXEC);
    char text[8] = "";
    CHECK(read(reader, text, 2) == 2 && mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, 0) != MAP_FAILED);
    add(twin, "two");
    CHECK(read(reader, text, 7) == 5 && !strcmp(text, "e two"));
    CHECK(fcntl(reader, F_GETFD) == FD_CLOEXEC && fcntl(twin, F_GETFD) == 0);
}

static void standard_output(void)
{
    CHECK(dup2(fd, 1) == 1 && printf("two") == 3 && !fflush(stdout));
}

static void closed_output(void)
{
    CHECK(!close(1) && open("a", O_WRONLY | O_APPEND) == 1 && printf("two") == 3 && !fflush(stdout));
    lseek(fd, 0, SEEK_END);
}

static void forked(void)
{
    pid_t child = fork();
    if (child == 0) {
        add(fd, "two");
        put("child's", "own");
        exit(0);
    }
    reap(child);
    CHECK(holds("child's", "own"));
}

static void vforked(void)
{
    pid_t child = vfork();
    if (child == 0)
        _exit(execlp("sh", "sh", "-c", "printf $3 >&3", "0", "1", "2", "two", "4", "5", "6", NULL));
    reap(child);
}

static void executed(void)
{
    CHECK(fcntl(create("closed by exec", "whole"), F_SETFD, FD_CLOEXEC) == 0);
    FAILS(ENOENT, execl("/none", "none", NULL));
    add(4, " still");
    execv("/bin/sh", SHELL("printf 'two three' >&3"));
}

static void spawned(void)
{
    pid_t child;
    OK(posix_spawnp(&child, "sh", NULL, NULL, SHELL("printf two >&3"), environ));
    reap(child);
}

static void spawned_with_actions(void)
{
    pid_t child;
    posix_spawn_file_actions_t actions;
    put("input", "two");
    OK(fcntl(fd, F_SETFD, FD_CLOEXEC) | posix_spawn_file_actions_init(&actions));
    OK(posix_spawn_file_actions_addopen(&actions, 0, "input", O_RDONLY, 0));
    OK(posix_spawn_file_actions_adddup2(&actions, fd, 1));
    OK(posix_spawn(&child, "/bin/sh", &actions, NULL, SHELL("cat"), environ));
    reap(child);
}

static void system_command(void)
{
    /* The command sees this too, though it stays in the buffer. */
    OK(fcntl(create("kept", "two"), F_SETFD, FD_CLOEXEC));
    OK(system("cat kept >&3"));
}

static void piped_command(void)
{
    FILE *command = popen("cat >&3", "w");
    CHECK(fputs("two", command) >= 0 && !pclose(command));
}

static void script(void)
{
    put("script", "#!/bin/sh\nprintf two >&3");
    OK(chmod("script", 0755) || system("./script"));
}

static void asynchronous(void)
{
    struct aiocb block = {.aio_fildes = fd, .aio_buf = "two", .aio_nbytes = 3, .aio_offset = 4};
    CHECK(!aio_write(&block) && !aio_suspend((const struct aiocb *[]){&block}, 1, NULL));
    CHECK(aio_return(&block) == 3);
    lseek(fd, 0, SEEK_END);
}

static void kernel_queue(void)
{
    unsigned long context = 0;
    syscall(SYS_io_setup, 1, &context);
    CHECK(syscall(SYS_write, fd, "two", 3) == 3 && syscall(SYS_write, create("later", ""), "real", 4) == 4);
}

static void spliced(void)
{
    int ends[2];
    OK(pipe(ends));
    add(ends[1], "two");
    CHECK(splice(ends[0], NULL, fd, NULL, 3, 0) == 3);
}

static void sent(void)
{
    int ends[2], received;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct iovec byte = {(char[]){0}, 1};
    struct msghdr message = {.msg_iov = &byte, .msg_iovlen = 1, .msg_control = control};
    message.msg_controllen = sizeof control;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    CHECK(sendmsg(ends[0], &message, 0) == 1 && recvmsg(ends[1], &message, 0) == 1);
    memcpy(&received, CMSG_DATA(header), sizeof fd);
    add(received, "two");
}

static void unknown_control(void)
{
    int bytes;
    CHECK(!ioctl(fd, FIGETBSZ, &bytes) && bytes > 0);
    add(fd, "two");
}

static void polled(void)
{
    struct pollfd asked = {fd, POLLOUT, 0};
    fd_set set = {0};
    CHECK(poll(&asked, 1, 0) == 1 && asked.revents == POLLOUT);
    FD_SET(create("b", ""), &set);
    CHECK(select(5, &set, NULL, NULL, &(struct timeval){0, 0}) == 1);
    add(fd, "two");
}

static void linked(void)
{
    OK(link("a", "b"));
    add(fd, "two");
    CHECK(holds("b", "one two"));
}

static void attributed(void)
{
    int refused = fsetxattr(fd, "user.note", "x", 1, 0);
    CHECK(refused ? errno == ENOTSUP : getxattr("a", "user.note", NULL, 0) == 1);
    add(fd, "two");
}

static void descriptor_path(void)
{
    CHECK(holds("/dev/fd/3", "one "));
    add(fd, "two");
    CHECK(holds("/proc/self/fd/3", "one two"));
}

static void reopened(void)
{
    FILE *file = fopen("first", "w");
    CHECK(fputs("kept", file) >= 0 && freopen("a", "a", file) == file && holds("first", "kept"));
    CHECK(fputs("two", file) >= 0 && !fclose(file));
    lseek(fd, 0, SEEK_END);
}

static void wide(void)
{
    wchar_t line[9];
    FILE *file = fdopen(dup(fd), "w");
    CHECK(fwprintf(file, L"%.0ls%.0f%s", L"x", 2.0, "wo") == 3 && !fclose(file) && holds("a", "one 2wo"));
    put("b", "line");
    CHECK(pwrite(fd, "t", 1, 4) == 1 && fgetws(line, 9, fopen("b", "r")) && !wcscmp(line, L"line"));
}

static void printed(void)
{
    CHECK(dprintf(fd, "%s", "two") == 3);
}

static int is_a(const char *path, const struct stat *status, int kind)
{
    return kind == FTW_F && !strcmp(path, "./a") && status->st_size == 4;
}

static void walked(void)
{
    CHECK(ftw(".", is_a, 4) == 1);
    add(fd, "two");
}

static int play(int argc, char **argv)
{
    SCENARIO(shared_map) SCENARIO(other_descriptors) SCENARIO(standard_output) SCENARIO(closed_output)
    SCENARIO(forked) SCENARIO(vforked) SCENARIO(executed) SCENARIO(spawned) SCENARIO(spawned_with_actions)
    SCENARIO(system_command) SCENARIO(piped_command) SCENARIO(script) SCENARIO(asynchronous)
    SCENARIO(kernel_queue) SCENARIO(spliced) SCENARIO(sent) SCENARIO(unknown_control) SCENARIO(polled)
    SCENARIO(linked) SCENARIO(attributed) SCENARIO(descriptor_path) SCENARIO(reopened) SCENARIO(wide)
    SCENARIO(printed) SCENARIO(walked)
    return 2;
}

int main(int argc, char **argv)
{
    fd = create("a", "one ");
    OK(play(argc, argv));
    add(fd, " three");
    CHECK(holds("a", "one two three"));
}
