! The handles. One that is not open holds NULL, which the library refuses and closes without complaint.
module millpond_m_handles
    use, intrinsic :: iso_c_binding
    use, intrinsic :: iso_fortran_env, only: int32, int64
    implicit none

    ! An array of millpond_protect_append. The library keeps the addresses of `address` and `rows`.
    type :: protected_rows
        character(:), allocatable :: name
        type(c_ptr) :: address = c_null_ptr
        integer(int64) :: rows = 0, rows_max = 0
        ! The program's count is one of these two.
        integer(int32), pointer :: count32 => null()
        integer(int64), pointer :: count64 => null()
        type(protected_rows), pointer :: next => null()
    end type

    ! What all handles to one stream share. It is emptied with its store but never freed, so that a stream
    ! or a writer that outlives the store finds NULL here and not freed memory.
    type :: stream_state
        type(c_ptr) :: handle = c_null_ptr
        type(protected_rows), pointer :: appended => null()
        type(stream_state), pointer :: next => null()
    end type

    type :: millpond_store
        type(c_ptr) :: handle = c_null_ptr
        ! The head of a list, and no stream itself. Copies of the handle share it.
        type(stream_state), pointer :: streams => null()
    end type

    type :: millpond_stream
        type(stream_state), pointer :: state => null()
    end type

    type :: millpond_writer
        type(c_ptr) :: handle = c_null_ptr
        type(millpond_stream) :: stream
    end type

    type :: millpond_step
        type(c_ptr) :: handle = c_null_ptr
    end type

    type :: millpond_follower
        type(c_ptr) :: handle = c_null_ptr
    end type

    type :: millpond_transaction
        type(c_ptr) :: handle = c_null_ptr
    end type

    type :: millpond_service
        type(c_ptr) :: handle = c_null_ptr
    end type

    type :: millpond_table
        type(c_ptr) :: handle = c_null_ptr
    end type

    type :: millpond_record
        type(c_ptr) :: handle = c_null_ptr
    end type

    type :: millpond_scan
        type(c_ptr) :: handle = c_null_ptr
    end type

    type :: millpond_stats
        type(c_ptr) :: handle = c_null_ptr
    end type

    type :: millpond_file
        type(c_ptr) :: handle = c_null_ptr
    end type

contains

    type(c_ptr) function handle_of(stream)
        type(millpond_stream), intent(in) :: stream
        handle_of = c_null_ptr
        if (associated(stream%state)) handle_of = stream%state%handle
    end function

    function appended_to(stream) result(first)
        type(millpond_stream), intent(in) :: stream
        type(protected_rows), pointer :: first
        first => null()
        if (associated(stream%state)) first => stream%state%appended
    end function
end module
