#ifndef MILLPOND_TOGETHER_H
#define MILLPOND_TOGETHER_H

#include <stdbool.h>

/* Whether this is a first life under --mpi-transport. */
bool together_is_wanted(void);
/* The real MPI_Init_thread, with the launcher's other processes, for any number of threads. */
int together_start(int *argc, char ***argv);

#endif
