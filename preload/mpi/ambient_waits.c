/* Waits with a deadline. The program reckons one from its last reading of a clock, which in a replay is a past time
 * or another node's uptime. Left alone, the wait would end at once or last for days; moved onto the real clock, it
 * lasts as long as the program meant. */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>

#include "ambient.h"

/* A deadline after this, in the year 2200, stands for "never". */
#define DEADLINE_SECONDS_MAX 7258118400

static const struct timespec *moved(clockid_t clock, const struct timespec *deadline, struct timespec *room) {
    int64_t shift_ns = ambient_shift_ns(clock);
    if (shift_ns == 0 || !deadline || deadline->tv_sec <= 0 || deadline->tv_sec > DEADLINE_SECONDS_MAX ||
        deadline->tv_nsec < 0 || deadline->tv_nsec >= NS_PER_SECOND)
        return deadline;
    int64_t ns = (int64_t)deadline->tv_sec * NS_PER_SECOND + deadline->tv_nsec - shift_ns;
    *room = ns > 0 ? (struct timespec){ns / NS_PER_SECOND, ns % NS_PER_SECOND} : (struct timespec){0};
    return room;
}

#define MOVED(clock, deadline) (BY_PROGRAM() ? moved(clock, deadline, &(struct timespec){0}) : (deadline))

/* A condition variable does not tell its clock, but no node has been up for thirty years. */
static clockid_t clock_of(const struct timespec *deadline) {
    return deadline && deadline->tv_sec < 1000000000 ? CLOCK_MONOTONIC : CLOCK_REALTIME;
}

INTERPOSE(int, pthread_cond_timedwait, pthread_cond_t *cond, pthread_mutex_t *mutex, const struct timespec *deadline) {
    return NEXT(pthread_cond_timedwait)(cond, mutex, MOVED(clock_of(deadline), deadline));
}

INTERPOSE(int, pthread_mutex_timedlock, pthread_mutex_t *mutex, const struct timespec *deadline) {
    return NEXT(pthread_mutex_timedlock)(mutex, MOVED(CLOCK_REALTIME, deadline));
}

INTERPOSE(int, sem_timedwait, sem_t *semaphore, const struct timespec *deadline) {
    return NEXT(sem_timedwait)(semaphore, MOVED(CLOCK_REALTIME, deadline));
}

INTERPOSE(int, clock_nanosleep, clockid_t clock, int flags, const struct timespec *time, struct timespec *left) {
    return NEXT(clock_nanosleep)(clock, flags, flags & TIMER_ABSTIME ? MOVED(clock, time) : time, left);
}

#if __GLIBC_PREREQ(2, 30)
INTERPOSE(int, pthread_cond_clockwait, pthread_cond_t *cond, pthread_mutex_t *mutex, clockid_t clock,
          const struct timespec *deadline) {
    return NEXT(pthread_cond_clockwait)(cond, mutex, clock, MOVED(clock, deadline));
}

INTERPOSE(int, pthread_mutex_clocklock, pthread_mutex_t *mutex, clockid_t clock, const struct timespec *deadline) {
    return NEXT(pthread_mutex_clocklock)(mutex, clock, MOVED(clock, deadline));
}

INTERPOSE(int, sem_clockwait, sem_t *semaphore, clockid_t clock, const struct timespec *deadline) {
    return NEXT(sem_clockwait)(semaphore, clock, MOVED(clock, deadline));
}
#endif
