/* Millpond: a transactional burst buffer. C99 and C++. Link with `pkg-config --cflags --libs millpond`.
 *
 * Errors     A function that returns int returns MILLPOND_OK or an error status. After an error,
 *            millpond_last_error() says why, and a pointer that the call was to give is NULL.
 * Ownership  Close each handle once, in any order; closing NULL does nothing. A stream has no close: it
 *            belongs to its store. A result marked "free it" is one block from malloc().
 *            Arguments are not kept after a call, unless its comment says so.
 * Threads    Any thread may call anything on any handle at any time, except during or after that handle's
 *            close. Inherited handles do not work in a forked child, where closing them is harmless.
 * Text       Paths and files' names are bytes; other text is UTF-8. Options are "key=value ...", or NULL.
 * Groups     Every member makes the calls marked "collective", in the same order for one stream or label.
 */
#ifndef MILLPOND_H
#define MILLPOND_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct millpond_store millpond_store;
typedef struct millpond_stream millpond_stream;
typedef struct millpond_writer millpond_writer;
typedef struct millpond_step millpond_step;
typedef struct millpond_follower millpond_follower;
typedef struct millpond_transaction millpond_transaction;
typedef struct millpond_service millpond_service;
typedef struct millpond_table millpond_table;
typedef struct millpond_record millpond_record;
typedef struct millpond_scan millpond_scan;
typedef struct millpond_stats millpond_stats;
typedef struct millpond_file millpond_file;

enum {
    MILLPOND_OK = 0,
    MILLPOND_ERR_ABORTED = 1,     /* the step or transaction certainly did not commit */
    MILLPOND_ERR_CONFLICT = 2,    /* something else holds what was asked for */
    MILLPOND_ERR_EXISTS = 3,
    MILLPOND_ERR_NOT_FOUND = 4,
    MILLPOND_ERR_FULL = 5,        /* no room in the buffer or the directory */
    MILLPOND_ERR_TIMEOUT = 6,     /* the outcome is not known yet */
    MILLPOND_ERR_CORRUPT = 7,     /* stored bytes are missing or fail their checksum */
    MILLPOND_ERR_UNAVAILABLE = 8, /* a server or the directory is out of reach; the outcome is not known */
    MILLPOND_ERR_WRITER_LOST = 9, /* a followed stream's writers died */
    MILLPOND_ERR_DENIED = 10,
    MILLPOND_ERR_INVALID = 11,
    MILLPOND_ERR_INTERNAL = 12    /* a bug in Millpond */
};

/* Element types. BOOL is one byte; C64 and C128 are pairs of float and of double. */
enum {
    MILLPOND_BOOL = 1,
    MILLPOND_I8 = 2, MILLPOND_I16 = 3, MILLPOND_I32 = 4, MILLPOND_I64 = 5,
    MILLPOND_U8 = 6, MILLPOND_U16 = 7, MILLPOND_U32 = 8, MILLPOND_U64 = 9,
    MILLPOND_F16 = 10, MILLPOND_BF16 = 11, MILLPOND_F32 = 12, MILLPOND_F64 = 13,
    MILLPOND_C64 = 14, MILLPOND_C128 = 15
};

/* What a wait waits for, and the timeout, otherwise in seconds, that sets no limit of its own. */
enum { MILLPOND_COPIED = 1, MILLPOND_COMMITTED = 2, MILLPOND_DRAINED = 3 };
#define MILLPOND_NO_TIMEOUT (-1.0)

const char *millpond_version(void);
/* This thread's last error, valid until its next one, and the step that it is about, or -1. */
const char *millpond_last_error(void);
int64_t millpond_last_error_step(void);

/* ---- Stores and streams. For MPI, see millpond_mpi.h. ---- */

/* Options: any setting (memory=4G, ...), mode=r to read only, run=, and group= with rank= and size=. */
int millpond_open(const char *path, const char *options, millpond_store **store);
int millpond_open_group(const char *path, const char *group, int64_t rank, int64_t size,
                        const char *options, millpond_store **store);
/* A store of its own, to be closed like any other, through which this process writes alone. */
int millpond_alone(millpond_store *store, millpond_store **alone);
/* `live` is 1 if reads come from a server. Any result may be NULL. */
int millpond_store_info(millpond_store *store, int64_t *rank, int64_t *size, int *live);
/* Returns when all that is committed is in the directory. */
int millpond_drain(millpond_store *store);
/* Collective, and cheap. `stop` is 1 once the job's time limit is near, at the same call on all ranks. */
int millpond_should_stop(millpond_store *store, int *stop);
/* Waits for this process's steps and returns any failure not yet reported. Frees the store and its
 * streams whatever it returns. With embedded servers, the last writer's close also drains. */
int millpond_close(millpond_store *store);
/* Closes as a writer that failed: waits for no other rank, and followers get MILLPOND_ERR_WRITER_LOST. */
int millpond_abandon(millpond_store *store);

/* Options, which are stored: keep=N|all, drain=eager|lazy, priority=N. One name gives one handle. */
int millpond_stream_open(millpond_store *store, const char *name, const char *options,
                         millpond_stream **stream);
int millpond_stream_options(millpond_stream *stream, char **options);         /* free it */
int millpond_streams(millpond_store *store, char ***names, int64_t *count);   /* free it */
/* Collective. Drops the steps above `step`; -1 empties the stream. */
int millpond_rewind(millpond_stream *stream, int64_t step);
/* Collective, and cheap. `due` is 1 when a checkpoint is worth its cost, by the setting mtbf. */
int millpond_due(millpond_stream *stream, int *due);
/* No more steps will come. */
int millpond_finish(millpond_stream *stream);

/* ---- Blocks. Each array argument has `ndim` entries, slowest axis first; ndim = 0 is a scalar. ----
 *
 *   shape    the global array. NULL: the block is the whole array, and equal on all ranks that give it
 *   start    the block's first element in it. NULL: zeros
 *   count    the block's lengths, without halos. NULL: the whole of `shape`
 *   halo     halo[i] more cells lie on both sides of axis i, and are neither read nor written. NULL: none
 *   strides  bytes from an element to the next along each axis, of any sign. NULL: C order
 *   data     the first cell of the halo; with strides, the block's first element. NULL if it has none
 */

/* ---- Checkpoint and resume ---- */

/* Keeps `data`, for each checkpoint and resume. Protecting a name again replaces it. */
int millpond_protect(millpond_stream *stream, const char *name, int type, int ndim, const int64_t *shape,
                     const int64_t *start, const int64_t *count, const int64_t *halo, void *data);
/* Rows of `row` elements, joined in rank order. Keeps `pointer`, the address of your pointer to them, and
 * `count`, the address of their number, and reads both at each checkpoint and resume. */
int millpond_protect_append(millpond_stream *stream, const char *name, int type, int64_t row,
                            const void *pointer, int64_t *count);
int millpond_unprotect(millpond_stream *stream, const char *name);
/* Collective. Writes, puts all that is protected, and commits; the arrays may change once it returns.
 * It waits for no other rank. If it fails on one rank, the step aborts on all. */
int millpond_checkpoint(millpond_stream *stream, int64_t step);
/* millpond_wait for this process's last checkpoint, if there is one. */
int millpond_checkpoint_wait(millpond_stream *stream, int until, double timeout);
/* Collective. Fills all that is protected from the highest whole step, the same on every rank; `step`
 * is -1 if there is none. A missing variable, or another shape or type, fills nothing on this rank.
 * An appended variable's count is the room in rows before the call, and the rows filled after it. */
int millpond_resume(millpond_stream *stream, int64_t *step);
/* These two look at the step that the next millpond_resume fills from, and are part of that collective.
 * The rows to allocate: this rank's own at the same rank count, else an even share; 0 with no step. */
int millpond_resume_count(millpond_stream *stream, const char *name, int64_t *count);
/* The step itself, or NULL. */
int millpond_resume_step(millpond_stream *stream, millpond_step **step);

/* ---- Writing ---- */

/* Collective. Begins a step. */
int millpond_write(millpond_stream *stream, int64_t step, millpond_writer **writer);
/* Collective. Begins one that commits without members that die. millpond_resume passes over it then. */
int millpond_write_partial(millpond_stream *stream, int64_t step, millpond_writer **writer);
/* Begins a sub-transaction, which only its `count` ranks declare: those in `ranks`, or any if that is NULL.
 * `sub` is a writer like any other. A wait gives its own outcome, before the step's; an abort leaves the step
 * open, and the name may be begun again. Options: optional=true lets the step commit if it fails. */
int millpond_sub(millpond_writer *writer, const char *name, int64_t count, const int64_t *ranks,
                 const char *options, millpond_writer **sub);
/* Options: fill=X lets holes read as X; dims='y,x' names the axes; copy=false returns at once, and keeps
 * `data`, which must stay as it is until a wait for MILLPOND_COPIED or the store's close. */
int millpond_put(millpond_writer *writer, const char *name, int type, int ndim, const int64_t *shape,
                 const int64_t *start, const int64_t *count, const int64_t *halo, const void *data,
                 const char *options);
int millpond_put_strided(millpond_writer *writer, const char *name, int type, int ndim, const int64_t *shape,
                         const int64_t *start, const int64_t *count, const int64_t *strides,
                         const void *data, const char *options);
/* Blocks of any length, joined along the first axis in rank order. Options: dims, copy. */
int millpond_append(millpond_writer *writer, const char *name, int type, int ndim, const int64_t *count,
                    const void *data, const char *options);
/* A block inside the buffer to compute into, in C order and not cleared. It can be written until the
 * commit and read until the writer's close. Options: fill, dims. */
int millpond_reserve(millpond_writer *writer, const char *name, int type, int ndim, const int64_t *shape,
                     const int64_t *start, const int64_t *count, const char *options, void **data);
/* Puts all that is protected in the writer's stream. */
int millpond_put_protected(millpond_writer *writer);
/* Where ranks differ, the lowest rank's value wins. */
int millpond_set_attr_i64(millpond_writer *writer, const char *name, int64_t value);
int millpond_set_attr_f64(millpond_writer *writer, const char *name, double value);
int millpond_set_attr_text(millpond_writer *writer, const char *name, const char *value);
int millpond_set_attr_json(millpond_writer *writer, const char *name, const char *value);
/* Waits for no other rank. A later failure comes from a wait, the next write, or the store's close. */
int millpond_commit(millpond_writer *writer);
/* Aborts the step on all ranks. `reason` may be NULL. */
int millpond_abort(millpond_writer *writer, const char *reason);
int millpond_wait(millpond_writer *writer, int until, double timeout);
/* `done` is 1 once the outcome is known. */
int millpond_done(millpond_writer *writer, int *done);
/* Does not wait. A step neither committed nor aborted fails, which the next write reports. */
int millpond_writer_close(millpond_writer *writer);

/* ---- Reading ---- */

int millpond_steps(millpond_stream *stream, int64_t **numbers, int64_t *count);   /* ascending; free it */
int millpond_step_open(millpond_stream *stream, int64_t number, millpond_step **step);
/* The highest step, or NULL. */
int millpond_latest(millpond_stream *stream, millpond_step **step);
/* `ranks` is the size of the group that wrote it. Any result may be NULL, here and in millpond_variable. */
int millpond_step_info(millpond_step *step, int64_t *number, int64_t *ranks);
/* What the step committed without: ranks that died, and sub-transactions that failed. */
int millpond_missing_ranks(millpond_step *step, int64_t **numbers, int64_t *count);   /* free it */
int millpond_missing_subs(millpond_step *step, char ***names, int64_t *count);    /* free it */
int millpond_keys(millpond_step *step, char ***names, int64_t *count);            /* free it */
int millpond_variable(millpond_step *step, const char *name, int *type, int *ndim);
int millpond_shape(millpond_step *step, const char *name, int ndim, int64_t *shape);
int millpond_dims(millpond_step *step, const char *name, char ***names, int64_t *count);   /* free it */
/* The box that one rank wrote. */
int millpond_of_rank(millpond_step *step, const char *name, int64_t rank, int ndim, int64_t *start,
                     int64_t *count);
/* Any box, whoever wrote it. `type` and `ndim` must be the variable's, and `count` is required. */
int millpond_read(millpond_step *step, const char *name, int type, int ndim, const int64_t *start,
                  const int64_t *count, const int64_t *halo, void *data);
int millpond_read_strided(millpond_step *step, const char *name, int type, int ndim, const int64_t *start,
                          const int64_t *count, const int64_t *strides, void *data);
int millpond_attr_keys(millpond_step *step, char ***names, int64_t *count);       /* free it */
int millpond_attr_i64(millpond_step *step, const char *name, int64_t *value);
int millpond_attr_f64(millpond_step *step, const char *name, double *value);
int millpond_attr_text(millpond_step *step, const char *name, char **value);      /* free it */
int millpond_attr_json(millpond_step *step, const char *name, char **value);      /* free it */
int millpond_step_close(millpond_step *step);

/* Every step once, in commit order. Options: after=N, name=, skip=true, until=close|finish, timeout=. */
int millpond_follow(millpond_stream *stream, const char *options, millpond_follower **follower);
/* Waits for the next step, which is NULL at the stream's end. */
int millpond_next(millpond_follower *follower, millpond_step **step);
int millpond_follower_close(millpond_follower *follower);
/* Forgets a named follower or claimant, which otherwise holds back `keep`. */
int millpond_unfollow(millpond_stream *stream, const char *name);

/* ---- Transactions: all that is done through one takes effect together, in any streams and stores ---- */

/* Collective. `label` may be NULL. Options: partial=true commits without members that die. */
int millpond_transaction_begin(millpond_store *store, const char *label, const char *options,
                               millpond_transaction **transaction);
/* The step commits with the transaction, even if its writer is closed first. Aborting it aborts all. */
int millpond_transaction_write(millpond_transaction *transaction, millpond_stream *stream, int64_t step,
                               millpond_writer **writer);
/* Collective. Waits for a step that claimants of this name have not had, and keeps it from them until the
 * outcome. NULL at the stream's end. Options: name=, until=close|finish, timeout=. */
int millpond_claim(millpond_transaction *transaction, millpond_stream *stream, const char *options,
                   millpond_step **step);
/* Removes a step, once the claimants of every name have had it. */
int millpond_remove(millpond_transaction *transaction, millpond_step *step);
/* The commit waits until the provider is ready; or until it has emptied its queue or died. */
int millpond_add_service(millpond_transaction *transaction, const char *name, const char *address);
int millpond_retire_service(millpond_transaction *transaction, const char *name, const char *address);
/* A standby joins; or a server hands over what it holds, and stops. */
int millpond_add_server(millpond_transaction *transaction, const char *id);
int millpond_retire_server(millpond_transaction *transaction, const char *id);
/* These five do what a writer's do. The commit includes the steps and sub-transactions that are open. */
int millpond_transaction_commit(millpond_transaction *transaction);
int millpond_transaction_abort(millpond_transaction *transaction, const char *reason);
int millpond_transaction_wait(millpond_transaction *transaction, int until, double timeout);
int millpond_transaction_done(millpond_transaction *transaction, int *done);
int millpond_transaction_close(millpond_transaction *transaction);

/* ---- Tables. A key is two arguments: its type, as text, and a pointer to it. ----
 *
 *   "int32" "int64" "uint32" "uint64"   int32_t and so on
 *   "float32" "float64" "float128"      float, double, and IEEE binary128
 *   "long double"                       a key of a float128 table, converted exactly
 *   "str"                               const char *. A call that takes one key takes the text itself
 *   "bytes"                             millpond_bytes
 *   "str[16]" "bytes[16]"               char[16], whose text ends at a NUL if there is one; 16 bytes
 *   "(int32, str)"                      a struct of these, or an array if they are all alike
 *
 * The type says what is in your memory, and a number may be of another width than the table's. The `_many`
 * calls take plain arrays of `count` keys. Values are bytes.
 */

typedef struct millpond_bytes { const void *data; int64_t size; } millpond_bytes;
/* A record's key in one index. In millpond_table_put_many, `key` is an array with one for each record. */
typedef struct millpond_index_key { const char *index, *type; const void *key; } millpond_index_key;
/* The size of the value of a record, or of a file, that does not exist. */
#define MILLPOND_ABSENT (-1)

/* Waits for no other rank. Options, which are stored: key=TYPE, which creates the table if there is none;
 * index.NAME=TYPE and unique.NAME=TYPE; range_size=, servers=, engine=redb|sqlite. Put a tuple in quotes. */
int millpond_table_open(millpond_store *store, const char *name, const char *options, millpond_table **table);
/* The same, with the ascending keys at which ranges begin. */
int millpond_table_open_split(millpond_store *store, const char *name, const char *options, int64_t count,
                              const char *type, const void *splits, millpond_table **table);
/* A handle of its own, whose writes take effect with the transaction and whose gets and finds are checked at
 * the commit. It reads its own writes, and does not scan. */
int millpond_transaction_table(millpond_transaction *transaction, millpond_table *table,
                               millpond_table **transacted);
int millpond_table_close(millpond_table *table);
int millpond_tables(millpond_store *store, char ***names, int64_t *count);        /* free it */
int millpond_table_info(millpond_table *table, char **type);                      /* free it */

/* Replaces the record, which then is in no index. */
int millpond_table_put(millpond_table *table, const char *type, const void *key, const void *value,
                       int64_t size);
/* With its keys in a number of `indexes`. Unless `expect` is NULL, the put gives MILLPOND_ERR_CONFLICT if the
 * record has another value than that, where a size of MILLPOND_ABSENT expects no record. */
int millpond_table_put_with(millpond_table *table, const char *type, const void *key, const void *value,
                            int64_t size, int64_t indexes, const millpond_index_key *index_keys,
                            const millpond_bytes *expect);
/* The values lie end to end, each of sizes[i] bytes, or of `size` if `sizes` is NULL. Atomic for each key. */
int millpond_table_put_many(millpond_table *table, int64_t count, const char *type, const void *keys,
                            const void *values, int64_t size, const int64_t *sizes, int64_t indexes,
                            const millpond_index_key *index_keys);
/* An absent key is no error. */
int millpond_table_delete(millpond_table *table, const char *type, const void *key);
int millpond_table_delete_many(millpond_table *table, int64_t count, const char *type, const void *keys);

/* `size` is the value's, or MILLPOND_ABSENT. A value of more than `room` bytes is an error, which gives the
 * size and leaves `value` alone. NULL and 0 ask only for the size. */
int millpond_table_get(millpond_table *table, const char *type, const void *key, void *value, int64_t room,
                       int64_t *size);
/* The same for each key. Value i goes i * room bytes into `values`; if one does not fit, none is written. */
int millpond_table_get_many(millpond_table *table, int64_t count, const char *type, const void *keys,
                            void *values, int64_t room, int64_t *sizes);
/* Each gives a record or NULL: the one with this key; the lowest; the highest; the nearest above the key;
 * the nearest below it; the one with this key, or else the nearest below. */
int millpond_table_find(millpond_table *table, const char *type, const void *key, millpond_record **record);
int millpond_table_first(millpond_table *table, millpond_record **record);
int millpond_table_last(millpond_table *table, millpond_record **record);
int millpond_table_next(millpond_table *table, const char *type, const void *key, millpond_record **record);
int millpond_table_prev(millpond_table *table, const char *type, const void *key, millpond_record **record);
int millpond_table_floor(millpond_table *table, const char *type, const void *key, millpond_record **record);
/* start <= key < stop. A bound may be NULL, or a tuple's first fields. Options: reverse=true, limit=N. */
int millpond_table_scan(millpond_table *table, const char *start_type, const void *start,
                        const char *stop_type, const void *stop, const char *options, millpond_scan **scan);
/* The record is NULL at the end. */
int millpond_scan_next(millpond_scan *scan, millpond_record **record);
int millpond_scan_close(millpond_scan *scan);

/* A key that `type` cannot hold exactly is an error, and writes nothing; a str[N] needs room for the NUL. A
 * str or bytes points into the record until its close. A type such as "2:int32" gives one field, from 0. */
int millpond_record_key(millpond_record *record, const char *type, void *key);
/* For a record from millpond_index_scan or millpond_index_box. */
int millpond_record_index_key(millpond_record *record, const char *type, void *key);
/* As millpond_table_get, but `size` may be NULL. */
int millpond_record_value(millpond_record *record, void *value, int64_t room, int64_t *size);
int millpond_record_close(millpond_record *record);

/* Records come into an index by a put, or by millpond_index_add. Options: unique=true. */
int millpond_table_add_index(millpond_table *table, const char *index, const char *type, const char *options);
int millpond_table_indexes(millpond_table *table, char ***names, int64_t *count); /* free it */
/* Any result may be NULL. */
int millpond_index_info(millpond_table *table, const char *index, char **type, int *unique);     /* free it */
/* Gives records that exist their keys in the index. If some do not, the others still get theirs. */
int millpond_index_add(millpond_table *table, const char *index, const char *type, const void *key,
                       const char *index_type, const void *index_key);
int millpond_index_add_many(millpond_table *table, const char *index, int64_t count, const char *type,
                            const void *keys, const char *index_type, const void *index_keys);
/* As millpond_table_scan, by index key. */
int millpond_index_scan(millpond_table *table, const char *index, const char *start_type, const void *start,
                        const char *stop_type, const void *stop, const char *options, millpond_scan **scan);
/* The records with low <= index key < high in every field. */
int millpond_index_box(millpond_table *table, const char *index, const char *low_type, const void *low,
                       const char *high_type, const void *high, millpond_scan **scan);

/* Counts the records of each range. */
int millpond_table_stats(millpond_table *table, millpond_stats **stats, int64_t *ranges);
/* Ranges count from 0, in key order. Any result may be NULL. `server` is an id, or NULL for a table that is
 * read from the directory; free it. `min` and `max` are records with no value, or NULL for an empty range. */
int millpond_stats_range(millpond_stats *stats, int64_t range, char **server, int64_t *count,
                         millpond_record **min, millpond_record **max);
int millpond_stats_close(millpond_stats *stats);

/* ---- Files. A name is a path from the store, whose folder must exist. Offsets are bytes, from 0. ---- */

/* Waits for no other rank. `mode` is as for fopen: "r", "w", "a" or "x", with "+" to both read and write.
 * Options: whole=true never lets it grow in place; drain=eager|lazy; permissions=640, less the umask. */
int millpond_file_open(millpond_store *store, const char *name, const char *mode, const char *options,
                       millpond_file **file);
/* A new file that replaces any of that name at the commit, whether it is closed before or after. Every member
 * that calls this may pwrite to it. */
int millpond_transaction_file(millpond_transaction *transaction, const char *name, millpond_file **file);
int millpond_file_pwrite(millpond_file *file, const void *data, int64_t size, int64_t offset);
/* At the end, in one piece even while other processes append. */
int millpond_file_append(millpond_file *file, const void *data, int64_t size);
/* `count` is less than `size` only at the end of the file. If it is NULL, that is an error. */
int millpond_file_pread(millpond_file *file, void *data, int64_t size, int64_t offset, int64_t *count);
/* Cuts the file, or extends it with a hole. Holes read as zeros. */
int millpond_file_truncate(millpond_file *file, int64_t size);
int millpond_file_size(millpond_file *file, int64_t *size);
/* Lets others read what this process wrote, and waits for its copies, but not for the drain. */
int millpond_file_sync(millpond_file *file);
/* Syncs, and frees the handle whatever it returns. With its last writer's close a file is whole. */
int millpond_file_close(millpond_file *file);
/* Closes as a writer that died: unless the file grows in place, it goes back to its earlier version. */
int millpond_file_abandon(millpond_file *file);
/* Any result may be NULL. `size` is MILLPOND_ABSENT if there is no such regular file. `modified` is in seconds
 * since 1970. `buffered` is 1 if the directory lacks this version, and `writing` if it is open to write. */
int millpond_file_info(millpond_store *store, const char *name, int64_t *size, int *permissions,
                       double *modified, int *buffered, int *writing);
/* The regular files in one folder, sorted. NULL is the store's own. */
int millpond_files(millpond_store *store, const char *folder, char ***names, int64_t *count);    /* free it */
/* Replaces any file of the new name, atomically. */
int millpond_rename_file(millpond_store *store, const char *from, const char *to);
int millpond_remove_file(millpond_store *store, const char *name);

/* ---- Services and servers ---- */

/* This process provides `name` at `address`, which is any text, until the close. */
int millpond_service_open(millpond_store *store, const char *name, const char *address,
                          millpond_service **service);
int millpond_service_ready(millpond_service *service);
/* `retiring` is 1 if a transaction waits for millpond_service_emptied, or has retired it. */
int millpond_service_retiring(millpond_service *service, int *retiring);
int millpond_service_emptied(millpond_service *service);
/* `stop` is 1 once it is retired, and 0 if the transaction aborts after millpond_service_emptied. */
int millpond_service_wait_stop(millpond_service *service, double timeout, int *stop);
int millpond_service_close(millpond_service *service);
/* The providers that have been added, are ready and live. */
int millpond_lookup(millpond_store *store, const char *name, char ***addresses, int64_t *count); /* free it */
/* The ids of the servers in one state, such as "up" or "standby", or with NULL of all. */
int millpond_servers(millpond_store *store, const char *state, char ***ids, int64_t *count);     /* free it */
/* Any result may be NULL. */
int millpond_server_info(millpond_store *store, const char *id, int64_t *pid, char **node);      /* free it */

/* ---- What millpond_mpi.h is made of, for other kinds of communicator ---- */

/* One member draws a nonce, and all open with it. */
int millpond_nonce(uint64_t *nonce);
int millpond_open_nonce(const char *path, uint64_t nonce, int64_t rank, int64_t size, const char *options,
                        millpond_store **store);
/* Makes `message` this thread's last error, and returns `status`. */
int millpond_fail(int status, const char *message);

#ifdef __cplusplus
}
#endif

#endif
