/* Says that an array has an element more than it has. */
#include <millpond.h>
#include <stdlib.h>

int main(void)
{
    millpond_store *store;
    millpond_stream *stream;
    millpond_writer *writer;
    int64_t shape[] = {101};
    double *array = calloc(100, sizeof *array);
    return millpond_open("out", NULL, &store) || millpond_stream_open(store, "s", NULL, &stream) ||
           millpond_write(stream, 0, &writer) ||
           millpond_put(writer, "x", MILLPOND_F64, 1, shape, NULL, NULL, NULL, array, NULL);
}
