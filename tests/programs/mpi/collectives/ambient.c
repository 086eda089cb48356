/* Rank 1 reads every clock and source of randomness, and tells rank 0 both before and after it may die. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/times.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

static const clockid_t steady_clocks[] = {CLOCK_MONOTONIC, CLOCK_PROCESS_CPUTIME_ID, CLOCK_THREAD_CPUTIME_ID};

static struct readings {
    double wtime;
    struct timespec before_init, day, utc, steady[3];
    struct timeval day_us;
    time_t seconds;
    clock_t used, elapsed;
    struct tms ticks;
    struct rusage usage;
    char host[80], processor[MPI_MAX_PROCESSOR_NAME], random[5][16];
} first, later;

static double seconds_of(struct timespec time) { return time.tv_sec + time.tv_nsec * 1e-9; }

/* The system call goes past the layer. */
static double real_seconds(clockid_t clock) {
    struct timespec now;
    syscall(SYS_clock_gettime, clock, &now);
    return seconds_of(now);
}

static void read_all(struct readings *into) {
    into->wtime = MPI_Wtime();
    clock_gettime(CLOCK_REALTIME, &into->day);
    for (int i = 0; i < 3; i++) clock_gettime(steady_clocks[i], &into->steady[i]);
    timespec_get(&into->utc, TIME_UTC);
    gettimeofday(&into->day_us, NULL);
    time(&into->seconds);
    into->used = clock();
    into->elapsed = times(&into->ticks);
    getrusage(RUSAGE_SELF, &into->usage);
    gethostname(into->host, sizeof into->host);
    MPI_Get_processor_name(into->processor, &(int){0});

    CHECK(getrandom(into->random[0], 16, 0) == 16 && getentropy(into->random[1], 16) == 0);
#if __GLIBC_PREREQ(2, 36)
    arc4random_buf(into->random[2], 16);
#endif
    int fd = open("/dev/urandom", O_RDONLY);
    FILE *stream = fopen("/dev/urandom", "r");
    CHECK(read(fd, into->random[3], 16) == 16 && fread(into->random[4], 4, 4, stream) == 4);
    close(fd);
    fclose(stream);
}

enum { WAIT_NS = 30000000 };

static struct timespec soon(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (struct timespec){now.tv_sec + (now.tv_nsec + WAIT_NS) / 1000000000, (now.tv_nsec + WAIT_NS) % 1000000000};
}

/* In a replay these deadlines have long passed, and the waits must still last. */
static void wait_for_deadlines(void) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static pthread_cond_t cond = PTHREAD_COND_INITIALIZER;
    sem_t semaphore;
    sem_init(&semaphore, false, 0);
    double start = real_seconds(CLOCK_MONOTONIC);
    struct timespec deadline = soon(CLOCK_REALTIME);
    pthread_mutex_lock(&mutex);
    while (pthread_cond_timedwait(&cond, &mutex, &deadline) != ETIMEDOUT) continue;
    deadline = soon(CLOCK_MONOTONIC);
    CHECK(sem_clockwait(&semaphore, CLOCK_MONOTONIC, &deadline) == -1 && errno == ETIMEDOUT);
    deadline = soon(CLOCK_MONOTONIC);
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &deadline, NULL);
    CHECK(real_seconds(CLOCK_MONOTONIC) - start > 2.9 * WAIT_NS * 1e-9);
}

int main(void) {
    clock_gettime(CLOCK_REALTIME, &first.before_init);
    begin();
    if (world_rank == 1) {
        wait_for_deadlines();
        /* Only the first life uses this CPU time, so the second is behind its log. */
        while (is_first_life() && real_seconds(CLOCK_THREAD_CPUTIME_ID) < 0.4) continue;
        read_all(&first);
        MPI_Send(&first, sizeof first, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
        may_die("read");
        MPI_Send(&first, sizeof first, MPI_BYTE, 0, 0, MPI_COMM_WORLD);

        read_all(&later);
        CHECK(later.wtime >= first.wtime && later.used >= first.used && later.elapsed >= first.elapsed);
        for (int i = 0; i < 3; i++) CHECK(seconds_of(later.steady[i]) >= seconds_of(first.steady[i]));
        CHECK(!timercmp(&later.usage.ru_utime, &first.usage.ru_utime, <));
        CHECK(memcmp(later.random, first.random, 16) != 0);
    } else if (world_rank == 0) {
        MPI_Recv(&first, sizeof first, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(&later, sizeof later, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(memcmp(&first, &later, sizeof first) == 0);
        /* The ranks' clocks have one origin. */
        CHECK(!under_layer() || MPI_Wtime() >= first.wtime);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    passed("ambient");
    return MPI_Finalize();
}
