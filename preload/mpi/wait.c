/* The wait and test families. Whatever depends on timing is the engine's choice, which it logs. */
#include "request.h"

/* How a call differs from the test of its kind. */
enum { TEST = 0, BLOCK = 1, KEEP = 2 };

enum { STACK_REQUESTS_MAX = 64 };

/* The first request that failed in a call. The handler runs last, when every request is in order again. */
struct failure {
    int code;
    struct transfer transfer;
};

/* The active ones among a call's requests. */
struct choice {
    int count;
    replay_request *engine;
    /* Where each is in the program's array, and which of them the engine chose. */
    int32_t *positions, *chosen;
    replay_request stack_engine[STACK_REQUESTS_MAX];
    int32_t stack_numbers[2 * STACK_REQUESTS_MAX];
};

static void note(struct failure *failure, const struct request *request) {
    if (failure->code != MPI_SUCCESS) return;
    *failure = (struct failure){request->error, request->transfer};
    comm_hold(request->transfer.comm);
    if (request->transfer.type) datatype_hold(request->transfer.type);
}

static int raise_failure(struct failure *failure, bool in_status) {
    int code = transfer_fail(&failure->transfer, failure->code, in_status ? MPI_ERR_IN_STATUS : failure->code);
    comm_release(failure->transfer.comm);
    if (failure->transfer.type) datatype_release(failure->transfer.type);
    return code;
}

FAST int conclude(struct failure *failure, bool in_status) {
    return UNLIKELY(failure->code != MPI_SUCCESS) ? raise_failure(failure, in_status) : MPI_SUCCESS;
}

/* Waits for a request and tells the program. Only a call with many statuses may touch MPI_ERROR. */
static int deliver(int how, MPI_Request *handle, MPI_Status *status, bool in_status, struct failure *failure) {
    struct request *request;
    TRY(request_find(*handle, &request));
    if (!request_is_active(request)) {
        status_empty(status);
        return MPI_SUCCESS;
    }
    request_settle(request);
    if (status != MPI_STATUS_IGNORE) {
        int error = in_status ? request->error : status->MPI_ERROR;
        *status = request->status;
        status->MPI_ERROR = error;
    }
    if (UNLIKELY(request->error != MPI_SUCCESS)) note(failure, request);
    if (how & KEEP) return MPI_SUCCESS;
    request_active_count--;
    request->stage = INACTIVE;
    if (!request->persistent) {
        request_recycle(request);
        *handle = MPI_REQUEST_NULL;
    }
    return MPI_SUCCESS;
}

FAST MPI_Status *status_at(MPI_Status *statuses, int index) {
    return statuses == MPI_STATUSES_IGNORE ? MPI_STATUS_IGNORE : &statuses[index];
}

FAST int check_array(int count, const MPI_Request *handles) {
    if (UNLIKELY(count < 0)) return layer_error(NULL, MPI_ERR_COUNT, "the count is %d", count);
    if (UNLIKELY(count && !handles)) return layer_error(NULL, MPI_ERR_REQUEST, "the requests' address is null");
    return MPI_SUCCESS;
}

FAST void choice_free(struct choice *choice) {
    if (UNLIKELY(choice->engine != choice->stack_engine)) free(choice->engine);
}

FAST int choice_gather(struct choice *choice, int count, const MPI_Request *handles) {
    TRY(check_array(count, handles));
    choice->count = 0;
    choice->engine = choice->stack_engine;
    choice->positions = choice->stack_numbers;
    if (UNLIKELY(count > STACK_REQUESTS_MAX)) {
        choice->engine = layer_allocate((size_t)count * (sizeof(replay_request) + 2 * sizeof(int32_t)));
        choice->positions = (int32_t *)(choice->engine + count);
    }
    choice->chosen = choice->positions + count;
    for (int i = 0; i < count; i++) {
        struct request *request;
        if (UNLIKELY(request_find(handles[i], &request) != MPI_SUCCESS)) {
            choice_free(choice);
            return MPI_ERR_REQUEST;
        }
        if (!request_is_active(request)) continue;
        choice->engine[choice->count] = request->engine;
        choice->positions[choice->count++] = i;
    }
    return MPI_SUCCESS;
}

/* Returns how many are complete, or MPI_UNDEFINED if none is active. */
FAST int choose(struct choice *choice, int32_t kind, int how) {
    return choice->count ? replay_choose(kind, how & BLOCK, choice->engine, choice->count, choice->chosen)
                         : MPI_UNDEFINED;
}

FAST int wait_one(int how, MPI_Request *handle, MPI_Status *status) {
    struct failure failure;
    failure.code = MPI_SUCCESS;
    TRY(check_array(1, handle));
    TRY(deliver(how, handle, status, false, &failure));
    return conclude(&failure, false);
}

static int wait_all(int how, int count, MPI_Request *handles, MPI_Status *statuses) {
    struct failure failure;
    failure.code = MPI_SUCCESS;
    TRY(check_array(count, handles));
    for (int i = 0; i < count; i++) TRY(deliver(how, &handles[i], status_at(statuses, i), true, &failure));
    return conclude(&failure, true);
}

static int take_any(int how, int count, MPI_Request *handles, int *index, int *flag, MPI_Status *status) {
    struct choice choice;
    TRY(choice_gather(&choice, count, handles));
    int complete = choose(&choice, REPLAY_ONE, how);
    *flag = complete != 0;
    *index = complete == 1 ? choice.positions[choice.chosen[0]] : MPI_UNDEFINED;
    choice_free(&choice);
    if (complete == MPI_UNDEFINED) status_empty(status);
    return complete == 1 ? wait_one(how, &handles[*index], status) : MPI_SUCCESS;
}

static int take_some(int how, int count, MPI_Request *handles, int *complete, int *indices, MPI_Status *statuses) {
    struct choice choice;
    TRY(choice_gather(&choice, count, handles));
    *complete = choose(&choice, REPLAY_SOME, how);
    int taken = choice.count ? *complete : 0;
    for (int i = 0; i < taken; i++) indices[i] = choice.positions[choice.chosen[i]];
    choice_free(&choice);

    struct failure failure;
    failure.code = MPI_SUCCESS;
    for (int i = 0; i < taken; i++) TRY(deliver(how, &handles[indices[i]], status_at(statuses, i), true, &failure));
    return conclude(&failure, true);
}

static int take_all(int how, int count, MPI_Request *handles, int *flag, MPI_Status *statuses) {
    struct choice choice;
    TRY(choice_gather(&choice, count, handles));
    *flag = choose(&choice, REPLAY_ALL, how) != 0;
    choice_free(&choice);
    return *flag ? wait_all(how, count, handles, statuses) : MPI_SUCCESS;
}

SERVE_AS(Wait, (MPI_Request *handle, MPI_Status *status), (handle, status), wait_one(BLOCK, handle, status));
SERVE_AS(Waitall, (int count, MPI_Request handles[], MPI_Status *statuses), (count, handles, statuses),
         wait_all(BLOCK, count, handles, statuses));
SERVE_AS(Waitany, (int count, MPI_Request handles[], int *index, MPI_Status *status), (count, handles, index, status),
         take_any(BLOCK, count, handles, index, &(int){0}, status));
SERVE_AS(Waitsome, (int count, MPI_Request handles[], int *complete, int indices[], MPI_Status *statuses),
         (count, handles, complete, indices, statuses), take_some(BLOCK, count, handles, complete, indices, statuses));

SERVE_AS(Test, (MPI_Request *handle, int *flag, MPI_Status *status), (handle, flag, status),
         take_any(TEST, 1, handle, &(int){0}, flag, status));
SERVE_AS(Testall, (int count, MPI_Request handles[], int *flag, MPI_Status *statuses),
         (count, handles, flag, statuses), take_all(TEST, count, handles, flag, statuses));
SERVE_AS(Testany, (int count, MPI_Request handles[], int *index, int *flag, MPI_Status *status),
         (count, handles, index, flag, status), take_any(TEST, count, handles, index, flag, status));
SERVE_AS(Testsome, (int count, MPI_Request handles[], int *complete, int indices[], MPI_Status *statuses),
         (count, handles, complete, indices, statuses), take_some(TEST, count, handles, complete, indices, statuses));

SERVE_AS(Request_get_status, (MPI_Request handle, int *flag, MPI_Status *status), (handle, flag, status),
         take_any(KEEP, 1, &handle, &(int){0}, flag, status));

#if HAS_MPI_4_1_CALLS
/* MPICH 4.2 declares the handles without const. */
#if defined(MPICH_NUMVERSION) && MPICH_NUMVERSION < 40300000
typedef MPI_Request kept_request;
#else
typedef const MPI_Request kept_request;
#endif

SERVE_AS(Request_get_status_all, (int count, kept_request handles[], int *flag, MPI_Status *statuses),
         (count, handles, flag, statuses), take_all(KEEP, count, (MPI_Request *)handles, flag, statuses));
SERVE_AS(Request_get_status_any, (int count, kept_request handles[], int *index, int *flag, MPI_Status *status),
         (count, handles, index, flag, status), take_any(KEEP, count, (MPI_Request *)handles, index, flag, status));
SERVE_AS(Request_get_status_some,
         (int count, kept_request handles[], int *complete, int indices[], MPI_Status *statuses),
         (count, handles, complete, indices, statuses),
         take_some(KEEP, count, (MPI_Request *)handles, complete, indices, statuses));
#endif
