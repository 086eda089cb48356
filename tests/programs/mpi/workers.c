/* workers TASKS MICROSECONDS: a master deals out tasks, and all that it sends depends on the order of the answers and
 * on the clock. Each side keeps a hash of what passed between them, and they compare those at the end. So a replay
 * that took another course than the survivors saw would show. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TASK, ANSWER, HASH, WORDS_MAX = 40000, SLOTS = 2, RANKS_MAX = 64 };

static uint64_t mix(uint64_t hash, uint64_t word)
{
    return (hash ^ word) * 0x9e3779b97f4a7c15u + (hash >> 29);
}

static uint64_t mix_all(uint64_t hash, const uint64_t *words, int count)
{
    for (int i = 0; i < count; i++)
        hash = mix(hash, words[i]);
    return hash;
}

static uint64_t now(void)
{
    return (uint64_t)(MPI_Wtime() * 1e9);
}

static void work(int pause)
{
    static uint64_t answer[WORDS_MAX];
    uint64_t task[2], hash = 0;
    for (;;) {
        uint64_t polls = 0;
        for (int is_there = 0; !is_there && polls < 50; polls++)
            MPI_Iprobe(0, TASK, MPI_COMM_WORLD, &is_there, MPI_STATUS_IGNORE);
        MPI_Recv(task, 2, MPI_UINT64_T, 0, TASK, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (task[0] == 0)
            break;
        usleep((useconds_t)pause);
        int count = task[0] % 16 == 0 ? WORDS_MAX : 2 + (int)(task[1] % 100);
        answer[0] = task[0];
        answer[1] = mix(polls, now());
        for (int i = 2; i < count; i++)
            answer[i] = mix(answer[i - 1], task[1]);
        hash = mix_all(mix_all(hash, task, 2), answer, count);
        (task[0] % 5 ? MPI_Send : MPI_Ssend)(answer, count, MPI_UINT64_T, 0, ANSWER, MPI_COMM_WORLD);
    }
    MPI_Send(&hash, 1, MPI_UINT64_T, 0, HASH, MPI_COMM_WORLD);
}

static uint64_t hashes[RANKS_MAX], course, dealt;

static void deal(int worker, uint64_t tasks)
{
    uint64_t task[2] = {dealt < tasks ? ++dealt : 0, course = mix(course, now())};
    if (task[0])
        hashes[worker] = mix_all(hashes[worker], task, 2);
    MPI_Send(task, 2, MPI_UINT64_T, worker, TASK, MPI_COMM_WORLD);
}

static int lead(int size, uint64_t tasks)
{
    static uint64_t answers[SLOTS][WORDS_MAX];
    MPI_Request requests[SLOTS];
    MPI_Status status;
    uint64_t sum = 0;
    int slot, count, wrong = 0;
    for (slot = 0; slot < SLOTS; slot++)
        MPI_Irecv(answers[slot], WORDS_MAX, MPI_UINT64_T, MPI_ANY_SOURCE, ANSWER, MPI_COMM_WORLD, &requests[slot]);
    for (int worker = 1; worker < size; worker++)
        deal(worker, tasks);
    for (uint64_t done = 1; done <= tasks; done++) {
        MPI_Waitany(SLOTS, requests, &slot, &status);
        MPI_Get_count(&status, MPI_UINT64_T, &count);
        hashes[status.MPI_SOURCE] = mix_all(hashes[status.MPI_SOURCE], answers[slot], count);
        course = mix(mix(course, (uint64_t)slot), answers[slot][1]);
        sum += answers[slot][0];
        if (done % 20 == 0)
            printf("%d done, course %016llx\n", (int)done, (unsigned long long)course), fflush(stdout);
        MPI_Irecv(answers[slot], WORDS_MAX, MPI_UINT64_T, MPI_ANY_SOURCE, ANSWER, MPI_COMM_WORLD, &requests[slot]);
        deal(status.MPI_SOURCE, tasks);
    }
    for (slot = 0; slot < SLOTS; slot++)
        MPI_Cancel(&requests[slot]);
    for (slot = 0; slot < SLOTS; slot++)
        MPI_Wait(&requests[slot], MPI_STATUS_IGNORE);
    for (int worker = 1; worker < size; worker++) {
        uint64_t hash;
        MPI_Recv(&hash, 1, MPI_UINT64_T, MPI_ANY_SOURCE, HASH, MPI_COMM_WORLD, &status);
        wrong += hash != hashes[status.MPI_SOURCE];
    }
    printf("sum %llu, workers that disagree: %d\n", (unsigned long long)sum, wrong);
    return wrong;
}

int main(int argc, char **argv)
{
    int rank, size, wrong = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (rank == 0)
        wrong = lead(size, strtoull(argv[1], NULL, 10));
    else
        work(atoi(argv[2]));
    MPI_Finalize();
    return wrong;
}
