/* The engine copies host memory only. A program that asks first then stages its GPU's buffers itself. */
#include "layer.h"

EXPORT int MPIX_Query_cuda_support(void) { return false; }
EXPORT int MPIX_Query_hip_support(void) { return false; }
EXPORT int MPIX_Query_rocm_support(void) { return false; }
EXPORT int MPIX_Query_ze_support(void) { return false; }

EXPORT int MPIX_GPU_query_support(int kind, int *supported) {
    (void)kind;
    *supported = false;
    return MPI_SUCCESS;
}
