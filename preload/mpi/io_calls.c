/* The entry points of reading and writing. */
#include "io.h"

/* What differs between reading and writing, and between calls with an offset and without. */
#define READS_BUFFER void *
#define WRITES_BUFFER const void *
#define AT_PARAMETERS MPI_File file, MPI_Offset offset
#define AT_ARGUMENTS file, offset
#define AT_ACCESS(how) file, (how) | AT_OFFSET, offset
#define NEXT_PARAMETERS MPI_File file
#define NEXT_ARGUMENTS file
#define NEXT_ACCESS(how) file, how, 0

#define WITH_COUNT(name, Count, way, where, how, function, parameters, arguments) \
    SERVE_AS(name, (where##_PARAMETERS, way##_BUFFER buffer, Count count, MPI_Datatype type SPREAD parameters), \
             (where##_ARGUMENTS, buffer, count, type SPREAD arguments), \
             function((struct file_access){where##_ACCESS(way | (how)), buffer, count, type} SPREAD arguments))
#if HAS_LARGE_COUNTS
#define ACCESS(name, ...) \
    WITH_COUNT(File_##name##_c, MPI_Count, __VA_ARGS__); \
    WITH_COUNT(File_##name, int, __VA_ARGS__)
#else
#define ACCESS(name, ...) WITH_COUNT(File_##name, int, __VA_ARGS__)
#endif

#define BLOCKING(name, way, where, how) ACCESS(name, way, where, how, access_now, (, MPI_Status *status), (, status))
#define STARTED(name, way, where) ACCESS(name, way, where, 0, access_start, (, MPI_Request *request), (, request))
#define SPLIT(name, way, where, how) \
    ACCESS(name##_begin, way, where, how, access_begin, (), ()); \
    SERVE_AS(File_##name##_end, (MPI_File file, way##_BUFFER buffer, MPI_Status *status), (file, buffer, status), \
             access_end(file, status))

/* Which rank gets which bytes depends on timing, and no rank's own log could hold the pointer. */
#define SHARED(name) \
    REFUSE(MPI_File_##name, "independent access at the shared file pointer"); \
    REFUSE(MPI_File_##name##_c, "independent access at the shared file pointer")

#define FAMILY(verb, way) \
    BLOCKING(verb, way, NEXT, 0); \
    BLOCKING(verb##_all, way, NEXT, TOGETHER); \
    BLOCKING(verb##_at, way, AT, 0); \
    BLOCKING(verb##_at_all, way, AT, TOGETHER); \
    BLOCKING(verb##_ordered, way, NEXT, IN_RANK_ORDER | TOGETHER); \
    STARTED(i##verb, way, NEXT); \
    STARTED(i##verb##_all, way, NEXT); \
    STARTED(i##verb##_at, way, AT); \
    STARTED(i##verb##_at_all, way, AT); \
    SPLIT(verb##_all, way, NEXT, 0); \
    SPLIT(verb##_at_all, way, AT, 0); \
    SPLIT(verb##_ordered, way, NEXT, IN_RANK_ORDER); \
    SHARED(verb##_shared); \
    SHARED(i##verb##_shared)

FAMILY(read, READS);
FAMILY(write, WRITES);
