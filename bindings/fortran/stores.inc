! Stores and streams.
module millpond_m_stores
    use millpond_m_arguments
    use millpond_m_handles
    implicit none
    private
    public :: millpond_open, millpond_open_group, millpond_nonce, millpond_open_nonce, millpond_alone, &
              millpond_store_info, millpond_drain, millpond_close, millpond_abandon, millpond_stream_open, &
              millpond_stream_options, millpond_streams, millpond_rewind, millpond_finish, millpond_version, &
              millpond_should_stop, millpond_due

contains

    subroutine millpond_open(path, store, options, status)
        character(*), intent(in) :: path
        type(millpond_store), intent(out) :: store
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        call options_text(options, text)
        call settle(c_open(c_text(path), text, store%handle), status)
        call opened(store)
    end subroutine

    subroutine millpond_open_group(path, group, rank, size, store, options, status)
        character(*), intent(in) :: path, group
        integer, intent(in) :: rank, size
        type(millpond_store), intent(out) :: store
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        call options_text(options, text)
        call settle(c_open_group(c_text(path), c_text(group), int(rank, int64), int(size, int64), text, &
                                 store%handle), status)
        call opened(store)
    end subroutine

    ! One member draws a nonce, and all open with it. millpond_open_mpi is made of these two.
    subroutine millpond_nonce(nonce, status)
        integer(int64), intent(out) :: nonce
        integer, intent(out), optional :: status
        call settle(c_nonce(nonce), status)
    end subroutine

    subroutine millpond_open_nonce(path, nonce, rank, size, store, options, status)
        character(*), intent(in) :: path
        integer(int64), intent(in) :: nonce
        integer, intent(in) :: rank, size
        type(millpond_store), intent(out) :: store
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        call options_text(options, text)
        call settle(c_open_nonce(c_text(path), nonce, int(rank, int64), int(size, int64), text, &
                                 store%handle), status)
        call opened(store)
    end subroutine

    subroutine millpond_alone(store, alone, status)
        type(millpond_store), intent(in) :: store
        type(millpond_store), intent(out) :: alone
        integer, intent(out), optional :: status
        call settle(c_alone(store%handle, alone%handle), status)
        call opened(alone)
    end subroutine

    subroutine millpond_store_info(store, rank, size, live, status)
        type(millpond_store), intent(in) :: store
        integer, intent(out), optional :: rank, size
        logical, intent(out), optional :: live
        integer, intent(out), optional :: status
        integer(int64) :: own, members
        integer(c_int) :: flag
        integer :: code
        code = c_store_info(store%handle, own, members, flag)
        call settle(code, status)
        if (code /= MILLPOND_OK) return
        if (present(rank)) rank = int(own)
        if (present(size)) size = int(members)
        if (present(live)) live = flag /= 0
    end subroutine

    subroutine millpond_drain(store, status)
        type(millpond_store), intent(in) :: store
        integer, intent(out), optional :: status
        call settle(c_drain(store%handle), status)
    end subroutine

    subroutine millpond_should_stop(store, stop, status)
        type(millpond_store), intent(in) :: store
        logical, intent(out) :: stop
        integer, intent(out), optional :: status
        integer(c_int) :: flag
        flag = 0
        call settle(c_should_stop(store%handle, flag), status)
        stop = flag /= 0
    end subroutine

    subroutine millpond_close(store, status)
        type(millpond_store), intent(inout) :: store
        integer, intent(out), optional :: status
        call settle(c_close(store%handle), status)
        call closed(store)
    end subroutine

    subroutine millpond_abandon(store, status)
        type(millpond_store), intent(inout) :: store
        integer, intent(out), optional :: status
        call settle(c_abandon(store%handle), status)
        call closed(store)
    end subroutine

    subroutine millpond_stream_open(store, name, stream, options, status)
        type(millpond_store), intent(in) :: store
        character(*), intent(in) :: name
        type(millpond_stream), intent(out) :: stream
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        type(c_ptr) :: handle
        call options_text(options, text)
        call settle(c_stream_open(store%handle, c_text(name), text, handle), status)
        if (c_associated(handle)) stream%state => state_of(store%streams, handle)
    end subroutine

    subroutine millpond_stream_options(stream, options, status)
        type(millpond_stream), intent(in) :: stream
        character(:), allocatable, intent(out) :: options
        integer, intent(out), optional :: status
        type(c_ptr) :: text
        call settle(c_stream_options(handle_of(stream), text), status)
        call adopt_text(text, options)
    end subroutine

    subroutine millpond_streams(store, names, status)
        type(millpond_store), intent(in) :: store
        type(millpond_text), allocatable, intent(out) :: names(:)
        integer, intent(out), optional :: status
        type(c_ptr) :: list
        integer(int64) :: count
        call settle(c_streams(store%handle, list, count), status)
        call adopt_names(list, count, names)
    end subroutine

    subroutine millpond_rewind(stream, step, status)
        type(millpond_stream), intent(in) :: stream
        class(*), intent(in) :: step
        integer, intent(out), optional :: status
        integer(int64) :: n
        integer :: code
        code = MILLPOND_OK
        call take_integer(step, 'step', n, code)
        if (code == MILLPOND_OK) code = c_rewind(handle_of(stream), n)
        call settle(code, status)
    end subroutine

    subroutine millpond_due(stream, due, status)
        type(millpond_stream), intent(in) :: stream
        logical, intent(out) :: due
        integer, intent(out), optional :: status
        integer(c_int) :: flag
        flag = 0
        call settle(c_due(handle_of(stream), flag), status)
        due = flag /= 0
    end subroutine

    subroutine millpond_finish(stream, status)
        type(millpond_stream), intent(in) :: stream
        integer, intent(out), optional :: status
        call settle(c_finish(handle_of(stream)), status)
    end subroutine

    function millpond_version() result(version)
        character(strlen(c_version())) :: version
        call copy_text(c_version(), version)
    end function

    subroutine opened(store)
        type(millpond_store), intent(inout) :: store
        if (c_associated(store%handle)) allocate (store%streams)
    end subroutine

    function state_of(head, handle) result(state)
        type(stream_state), pointer, intent(in) :: head
        type(c_ptr), intent(in) :: handle
        type(stream_state), pointer :: state
        state => head
        do while (.not. c_associated(state%handle, handle))
            if (.not. associated(state%next)) allocate (state%next, source=stream_state(handle))
            state => state%next
        end do
    end function

    subroutine closed(store)
        type(millpond_store), intent(inout) :: store
        type(stream_state), pointer :: state
        type(protected_rows), pointer :: array
        if (.not. associated(store%streams)) return
        state => store%streams%next
        do while (associated(state))
            state%handle = c_null_ptr
            do while (associated(state%appended))
                array => state%appended
                state%appended => array%next
                deallocate (array)
            end do
            state => state%next
        end do
        deallocate (store%streams)
        store%handle = c_null_ptr
    end subroutine
end module
