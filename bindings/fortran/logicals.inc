! Default logicals are wider than the store's, so they pass through a copy, and cannot be kept.
module millpond_m_logicals
    use millpond_m_transfers
    implicit none
    private
    public :: millpond_put, millpond_append, millpond_read

    interface millpond_put
        module procedure put
    end interface
    interface millpond_append
        module procedure append
    end interface
    interface millpond_read
        module procedure read_box
    end interface

contains

    subroutine put(writer, name, x, shape, start, halo, fill, dims, status)
        type(millpond_writer), intent(in) :: writer
        character(*), intent(in) :: name
        logical, intent(in), contiguous, target :: x(..)
        integer(int64), intent(in), optional :: shape(:), start(:)
        integer, intent(in), optional :: halo(:)
        logical, intent(in), optional :: fill
        character(*), intent(in), optional :: dims
        integer, intent(out), optional :: status
        type(array_block) :: block
        logical(c_bool), allocatable, target :: bytes(:)
        call narrow(block, x, bytes)
        if (present(fill)) then
            call put_block(writer, name, block, .false., shape, start, halo, dims, status, fill)
        else
            call put_block(writer, name, block, .false., shape, start, halo, dims, status)
        end if
    end subroutine

    subroutine append(writer, name, x, dims, status)
        type(millpond_writer), intent(in) :: writer
        character(*), intent(in) :: name
        logical, intent(in), contiguous, target :: x(..)
        character(*), intent(in), optional :: dims
        integer, intent(out), optional :: status
        type(array_block) :: block
        logical(c_bool), allocatable, target :: bytes(:)
        call narrow(block, x, bytes)
        call append_block(writer, name, block, .false., dims, status)
    end subroutine

    subroutine read_box(step, name, x, start, halo, status)
        type(millpond_step), intent(in) :: step
        character(*), intent(in) :: name
        logical, intent(inout), contiguous, target :: x(..)
        integer(int64), intent(in), optional :: start(:)
        integer, intent(in), optional :: halo(:)
        integer, intent(out), optional :: status
        type(array_block) :: block
        logical(c_bool), allocatable, target :: bytes(:)
        logical, pointer :: flat(:)
        ! The copy begins as `x`, so the halo comes back as it was.
        call narrow(block, x, bytes)
        call read_block(step, name, block, start, halo, status)
        if (size(bytes, kind=int64) == 0) return
        call c_f_pointer(c_loc(x), flat, shape(bytes, int64))
        flat = bytes
    end subroutine

    subroutine narrow(block, x, bytes)
        type(array_block), intent(out) :: block
        logical, intent(in), target :: x(..)
        logical(c_bool), allocatable, target, intent(out) :: bytes(:)
        logical, pointer :: flat(:)
        call describe_dense(block, c_null_ptr, shape(x, int64), MILLPOND_BOOL)
        allocate (bytes(max(0_int64, product(block%count))))
        if (size(bytes, kind=int64) == 0) return
        call c_f_pointer(c_loc(x), flat, shape(bytes, int64))
        bytes(:) = logical(flat, c_bool)
        block%address = c_loc(bytes)
    end subroutine
end module
