/* The C library's clocks. */
#define _GNU_SOURCE
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/times.h>

#include "ambient.h"

static int64_t leads_ns[AMBIENT_OTHER_CLOCK];
static __thread __attribute__((tls_model("initial-exec"))) int64_t shifts_ns[AMBIENT_OTHER_CLOCK + 1];

static enum ambient_kind kind_of(clockid_t clock) {
    switch (clock) {
    case CLOCK_REALTIME:
    case CLOCK_REALTIME_COARSE:
        return AMBIENT_REALTIME;
    case CLOCK_MONOTONIC:
    case CLOCK_MONOTONIC_COARSE:
        return AMBIENT_MONOTONIC;
    case CLOCK_MONOTONIC_RAW:
        return AMBIENT_MONOTONIC_RAW;
    case CLOCK_BOOTTIME:
        return AMBIENT_BOOTTIME;
    case CLOCK_PROCESS_CPUTIME_ID:
        return AMBIENT_PROCESS_CPU;
    case CLOCK_THREAD_CPUTIME_ID:
        return AMBIENT_THREAD_CPU;
    default:
        return AMBIENT_OTHER_CLOCK;
    }
}

static int64_t ns_of(struct timespec time) {
    return (int64_t)time.tv_sec * NS_PER_SECOND + time.tv_nsec;
}

/* What the program is told when the clock shows `real_ns`. The time of day is true again once a replay is over. */
static struct timespec logged(clockid_t clock, int64_t real_ns) {
    enum ambient_kind kind = kind_of(clock);
    int64_t ns = real_ns;
    if (kind == AMBIENT_REALTIME || kind == AMBIENT_OTHER_CLOCK)
        ambient_log(kind, &ns, sizeof ns);
    else
        ns = ambient_steady(kind, real_ns, &leads_ns[kind]);
    shifts_ns[kind] = ns - real_ns;
    return (struct timespec){ns / NS_PER_SECOND, ns % NS_PER_SECOND};
}

static struct timespec logged_now(clockid_t clock) {
    return logged(clock, ambient_real_ns(clock));
}

int64_t ambient_shift_ns(clockid_t clock) {
    return shifts_ns[kind_of(clock)];
}

INTERPOSE(int, clock_gettime, clockid_t clock, struct timespec *now) {
    int result = NEXT(clock_gettime)(clock, now);
    if (result == 0 && BY_PROGRAM()) *now = logged(clock, ns_of(*now));
    return result;
}

int64_t ambient_real_ns(clockid_t clock) {
    struct timespec now = {0};
    NEXT(clock_gettime)(clock, &now);
    return ns_of(now);
}

INTERPOSE(int, gettimeofday, struct timeval *now, void *zone) {
    int result = NEXT(gettimeofday)(now, zone);
    if (result == 0 && now && BY_PROGRAM()) {
        struct timespec told = logged(CLOCK_REALTIME, ns_of((struct timespec){now->tv_sec, now->tv_usec * 1000}));
        *now = (struct timeval){told.tv_sec, told.tv_nsec / 1000};
    }
    return result;
}

INTERPOSE(time_t, time, time_t *copy) {
    if (!BY_PROGRAM()) return NEXT(time)(copy);
    time_t now = logged_now(CLOCK_REALTIME_COARSE).tv_sec;
    if (copy) *copy = now;
    return now;
}

INTERPOSE(int, timespec_get, struct timespec *now, int base) {
    int result = NEXT(timespec_get)(now, base);
    if (result == TIME_UTC && BY_PROGRAM()) *now = logged(CLOCK_REALTIME, ns_of(*now));
    return result;
}

INTERPOSE(clock_t, clock, void) {
    if (!BY_PROGRAM()) return NEXT(clock)();
    return ns_of(logged_now(CLOCK_PROCESS_CPUTIME_ID)) / (NS_PER_SECOND / CLOCKS_PER_SEC);
}

INTERPOSE(clock_t, times, struct tms *used) {
    static int64_t leads_ticks[5];
    clock_t elapsed = NEXT(times)(used);
    if (elapsed == (clock_t)-1 || !BY_PROGRAM()) return elapsed;
    if (used) {
        clock_t *counters[] = {&used->tms_utime, &used->tms_stime, &used->tms_cutime, &used->tms_cstime};
        for (int i = 0; i < 4; i++)
            *counters[i] = ambient_steady(AMBIENT_TIMES, *counters[i], &leads_ticks[i]);
    }
    return ambient_steady(AMBIENT_TIMES, elapsed, &leads_ticks[4]);
}

static struct timeval steady_timeval(struct timeval real, int64_t *lead_us) {
    int64_t us = ambient_steady(AMBIENT_USAGE, (int64_t)real.tv_sec * 1000000 + real.tv_usec, lead_us);
    return (struct timeval){us / 1000000, us % 1000000};
}

INTERPOSE(int, getrusage, int who, struct rusage *usage) {
    static int64_t leads_us[3][2];
    int result = NEXT(getrusage)(who, usage);
    if (result == 0 && BY_PROGRAM()) {
        int64_t *lead_us = leads_us[who == RUSAGE_SELF ? 0 : who == RUSAGE_CHILDREN ? 1 : 2];
        usage->ru_utime = steady_timeval(usage->ru_utime, &lead_us[0]);
        usage->ru_stime = steady_timeval(usage->ru_stime, &lead_us[1]);
        /* The counts follow the two times. */
        ambient_log(AMBIENT_USAGE, (char *)usage + 2 * sizeof(struct timeval),
                    sizeof *usage - 2 * sizeof(struct timeval));
    }
    return result;
}
