/* Attributes live on the stand-ins, where the real MPI keeps them for every language. Only two predefined ones are
 * hidden: they would describe the singleton, and MPICH would start a launcher to ask it. */
#include "layer.h"

static bool is_hidden(int key) { return key == MPI_UNIVERSE_SIZE || key == MPI_APPNUM; }

static int not_set(int *flag) {
    *flag = false;
    return MPI_SUCCESS;
}

EXPORT int MPI_Comm_get_attr(MPI_Comm handle, int key, void *value, int *flag) {
    return is_hidden(key) ? not_set(flag) : REAL(Comm_get_attr)(handle, key, value, flag);
}
EXPORT_PROFILED(Comm_get_attr);

EXPORT int MPI_Attr_get(MPI_Comm handle, int key, void *value, int *flag) {
    return MPI_Comm_get_attr(handle, key, value, flag);
}
EXPORT_PROFILED(Attr_get);

/* The Fortran bindings bypass those names, for functions that no header declares. */
#if defined(MPICH_NUMVERSION)
EXPORT int MPII_Comm_get_attr(MPI_Comm handle, int key, void *value, int *flag, int kind) {
    static __typeof__(MPII_Comm_get_attr) *real;
    if (!real) real = layer_real("MPII_Comm_get_attr");
    /* Fortran's predefined keys are C's plus one. */
    return is_hidden(key) || is_hidden(key - 1) ? not_set(flag) : real(handle, key, value, flag, kind);
}
#elif defined(OPEN_MPI)
#define HIDE_FROM_FORTRAN(name) \
    EXPORT int name(void *attributes, int key, void *value, int *flag) { \
        static __typeof__(name) *real; \
        if (!real) real = layer_real(#name); \
        return is_hidden(key) ? not_set(flag) : real(attributes, key, value, flag); \
    }
HIDE_FROM_FORTRAN(ompi_attr_get_aint)
HIDE_FROM_FORTRAN(ompi_attr_get_fint)
#endif
