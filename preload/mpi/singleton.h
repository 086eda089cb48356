#ifndef MILLPOND_SINGLETON_H
#define MILLPOND_SINGLETON_H

/* The real MPI_Init_thread, for a world of this process alone. */
int singleton_start(int *argc, char ***argv, int required, int *provided);

#endif
