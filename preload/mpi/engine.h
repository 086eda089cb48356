/* What the MPI layer asks of libmillpond_rank.so, which knows no MPI. Both come from one build of Millpond.
 *
 * Ranks are those of the whole job. A call that cannot go on, such as a replay that diverges, ends the job and does
 * not return. One thread at a time may call, except for replay_ambient and replay_stop. */
#ifndef MILLPOND_ENGINE_H
#define MILLPOND_ENGINE_H

#include <stdint.h>

/* A source or a tag that matches any. Every other is 0 or more. */
#define REPLAY_ANY (-1)

typedef uint64_t replay_request;
/* A request that is complete from the start. It may be used any number of times. */
#define REPLAY_DONE ((replay_request)0)

typedef struct {
    /* The message's whole length. If that is over the receive's capacity, the rest was dropped. */
    uint64_t bytes;
    int32_t source, tag, cancelled;
} replay_status;

/* A send or receive that is over. `bytes` is what a receive got, and negative for a failure. */
typedef struct {
    int32_t slot, bytes;
} replay_ended;

/* The MPI's own transport. Any thread may call, one at a time, and nothing may block. A slot is a small number that
 * names one operation until it has ended. */
typedef struct {
    /* Both return 0 if the operation has begun. A receive takes any rank's message. */
    int32_t (*send)(int32_t slot, int32_t to, const void *data, int32_t bytes);
    int32_t (*receive)(int32_t slot, void *buffer, int32_t capacity);
    /* Returns how many have ended, or -1 if the transport has failed. `ended` has room for all slots. */
    int32_t (*test)(replay_ended *ended);
} replay_transport;

/* Before replay_start, with the real MPI's rank and size. It is used until replay_finish. */
void replay_offer_transport(const replay_transport *transport, int32_t rank, int32_t size);
/* All ranks have offered theirs, so none waits in the real MPI, and a death no longer ends the job. */
void replay_joined(void);

/* Makes this process the rank. Returns once all ranks are known. */
void replay_start(int32_t *rank, int32_t *size);
/* The rank has finalized, so it may exit. Waits for no other rank. */
void replay_finish(void);
/* Ends the whole job with `status`, and shows `message`. */
_Noreturn void replay_stop(int32_t status, const char *message);

/* Equal for the ranks that began on one node, and the same in every replay. */
int32_t replay_node(int32_t rank);
/* A number of at least 2^32 that no other call of this job gives, the same in every replay. */
uint64_t replay_unique(void);

/* Logs and sends a message, without waiting for its receiver. `data` is free again on return. A replay must send
 * the same messages in the same order, so never send because something happens to have arrived. */
void replay_send(int32_t to, uint64_t context, int32_t tag, const void *data, uint64_t bytes);
/* The same, but the request completes once a receive has matched the message. */
replay_request replay_send_synchronous(int32_t to, uint64_t context, int32_t tag, const void *data,
                                       uint64_t bytes);
/* `buffer` may be written during any later call, until the request completes. */
replay_request replay_receive(int32_t from, uint64_t context, int32_t tag, void *buffer, uint64_t capacity);
/* A request that completes when all of `parts` have. Each part is still waited for, after the whole. */
replay_request replay_join(const replay_request *parts, int32_t count);

/* Waits until `request` is complete, and ends it. `status` may be NULL. Logs nothing. */
void replay_wait(replay_request request, replay_status *status);
/* Ends a request that nobody will wait for. A receive still fills its buffer. */
void replay_forget(replay_request request);
/* Withdraws a receive that nothing has matched. Its status tells whether that worked. Does nothing to a send. */
void replay_cancel(replay_request request);

enum { REPLAY_ONE, REPLAY_SOME, REPLAY_ALL };
/* The test family, and with `block` Waitany and Waitsome. Puts the ascending positions of one complete request, of
 * some, or of all or none, in `chosen`, and returns how many. It ends no request. `count` is at least 1. */
int32_t replay_choose(int32_t how, int32_t block, const replay_request *requests, int32_t count, int32_t *chosen);

/* Returns whether a message is there, always so with `block`. With `claim` not NULL the message is taken out of
 * matching, and replay_receive_claimed must follow. */
int32_t replay_probe(int32_t from, uint64_t context, int32_t tag, int32_t block, replay_status *status,
                     replay_request *claim);
/* Makes a claim an ordinary receive's request. */
void replay_receive_claimed(replay_request claim, void *buffer, uint64_t capacity);

/* For a call that changes or reads the world outside, which a replay must not repeat. If it has been made before,
 * this gives what replay_answer logged, valid until the next call. Otherwise it returns NULL once all that led here
 * is stable: make the call, then replay_answer. If the rank dies in between, the call is made again. */
const void *replay_recall(uint64_t *bytes);
void replay_answer(const void *answer, uint64_t bytes);

/* For what a clock or a source of randomness has just answered in `value`: logs it, or in a replay overwrites it
 * with the logged one. `kind` tells the sources apart. It may be called before replay_start and by any thread, and
 * only the process's first thread is logged. */
void replay_ambient(uint32_t kind, void *value, uint64_t bytes);

#endif
