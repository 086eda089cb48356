! The constants of millpond.h.
module millpond_m_constants
    implicit none

    integer, parameter :: MILLPOND_OK = 0, MILLPOND_ERR_ABORTED = 1, MILLPOND_ERR_CONFLICT = 2, &
                          MILLPOND_ERR_EXISTS = 3, MILLPOND_ERR_NOT_FOUND = 4, MILLPOND_ERR_FULL = 5, &
                          MILLPOND_ERR_TIMEOUT = 6, MILLPOND_ERR_CORRUPT = 7, MILLPOND_ERR_UNAVAILABLE = 8, &
                          MILLPOND_ERR_WRITER_LOST = 9, MILLPOND_ERR_DENIED = 10, &
                          MILLPOND_ERR_INVALID = 11, MILLPOND_ERR_INTERNAL = 12

    integer, parameter :: MILLPOND_BOOL = 1, &
                          MILLPOND_I8 = 2, MILLPOND_I16 = 3, MILLPOND_I32 = 4, MILLPOND_I64 = 5, &
                          MILLPOND_U8 = 6, MILLPOND_U16 = 7, MILLPOND_U32 = 8, MILLPOND_U64 = 9, &
                          MILLPOND_F16 = 10, MILLPOND_BF16 = 11, MILLPOND_F32 = 12, MILLPOND_F64 = 13, &
                          MILLPOND_C64 = 14, MILLPOND_C128 = 15

    integer, parameter :: MILLPOND_COPIED = 1, MILLPOND_COMMITTED = 2, MILLPOND_DRAINED = 3
end module
