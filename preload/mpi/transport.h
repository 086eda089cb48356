#ifndef MILLPOND_TRANSPORT_H
#define MILLPOND_TRANSPORT_H

/* Collective in the real MPI. Comes before replay_start. */
void transport_offer(void);

#endif
