/* streams ROUNDS: every rank sends to every other without a pause, short and long messages, and checks each word that
 * it gets. So a kill at any moment is likely to find its victim in the middle of a message. No rank ends before the
 * standard input has. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORDS_MAX = 12000 };

static int length(int round)
{
    return round % 4 ? 1 + round % 300 : WORDS_MAX - round % 1000;
}

static uint64_t word(int round, int from, int to, int at)
{
    return (uint64_t)round << 40 | (uint64_t)from << 32 | (uint64_t)to << 24 | (uint64_t)at;
}

int main(int argc, char **argv)
{
    static uint64_t words[WORDS_MAX];
    int rank, size, wrong = 0, all_wrong, is_finalized, rounds = atoi(argv[1]);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int round = 0; round < rounds; round++) {
        for (int step = 1; step < size; step++) {
            int to = (rank + step) % size;
            for (int at = 0; at < length(round); at++)
                words[at] = word(round, rank, to, at);
            MPI_Send(words, length(round), MPI_UINT64_T, to, 0, MPI_COMM_WORLD);
        }
        for (int step = 1; step < size; step++) {
            int from = (rank + size - step) % size;
            MPI_Recv(words, WORDS_MAX, MPI_UINT64_T, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            for (int at = 0; at < length(round); at++)
                wrong += words[at] != word(round, from, rank, at);
        }
        if (rank == 0 && round == 10)
            puts("streaming"), fflush(stdout);
    }
    while (rank == 0 && getchar() != EOF)
        continue;
    MPI_Reduce(&wrong, &all_wrong, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    MPI_Finalize();
    MPI_Finalized(&is_finalized);
    if (rank == 0)
        printf("wrong words: %d\n", all_wrong);
    return !is_finalized;
}
