! Beginning and ending steps and sub-transactions.
module millpond_m_writers
    use millpond_m_arguments
    use millpond_m_handles
    implicit none
    private
    public :: millpond_write, millpond_write_partial, millpond_sub, millpond_commit, millpond_abort, &
              millpond_wait, millpond_done, millpond_writer_close

contains

    subroutine millpond_write(stream, step, writer, status)
        type(millpond_stream), intent(in) :: stream
        class(*), intent(in) :: step
        type(millpond_writer), intent(out) :: writer
        integer, intent(out), optional :: status
        integer(int64) :: n
        integer :: code
        code = MILLPOND_OK
        call take_integer(step, 'step', n, code)
        if (code == MILLPOND_OK) code = c_write(handle_of(stream), n, writer%handle)
        writer%stream = stream
        call settle(code, status)
    end subroutine

    subroutine millpond_write_partial(stream, step, writer, status)
        type(millpond_stream), intent(in) :: stream
        class(*), intent(in) :: step
        type(millpond_writer), intent(out) :: writer
        integer, intent(out), optional :: status
        integer(int64) :: n
        integer :: code
        code = MILLPOND_OK
        call take_integer(step, 'step', n, code)
        if (code == MILLPOND_OK) code = c_write_partial(handle_of(stream), n, writer%handle)
        writer%stream = stream
        call settle(code, status)
    end subroutine

    subroutine millpond_sub(writer, name, sub, ranks, count, options, status)
        type(millpond_writer), intent(in) :: writer
        character(*), intent(in) :: name
        type(millpond_writer), intent(out) :: sub
        integer, intent(in), optional :: ranks(:), count
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        integer :: code
        call options_text(options, text)
        code = MILLPOND_OK
        if (present(ranks) .eqv. present(count)) then
            call refuse(code, 'a sub-transaction needs either `ranks` or `count`')
        else if (present(ranks)) then
            code = c_sub(writer%handle, c_text(name), size(ranks, kind=int64), int(ranks, int64), text, &
                         sub%handle)
        else
            code = c_sub(writer%handle, c_text(name), int(count, int64), options=text, sub=sub%handle)
        end if
        sub%stream = writer%stream
        call settle(code, status)
    end subroutine

    subroutine millpond_commit(writer, status)
        type(millpond_writer), intent(in) :: writer
        integer, intent(out), optional :: status
        call settle(c_commit(writer%handle), status)
    end subroutine

    subroutine millpond_abort(writer, reason, status)
        type(millpond_writer), intent(in) :: writer
        character(*), intent(in), optional :: reason
        integer, intent(out), optional :: status
        if (present(reason)) then
            call settle(c_abort(writer%handle, c_text(reason)), status)
        else
            call settle(c_abort(writer%handle), status)
        end if
    end subroutine

    subroutine millpond_wait(writer, until, timeout, status)
        type(millpond_writer), intent(in) :: writer
        integer, intent(in), optional :: until
        class(*), intent(in), optional :: timeout
        integer, intent(out), optional :: status
        real(real64) :: seconds
        integer :: code
        code = MILLPOND_OK
        call take_timeout(timeout, seconds, code)
        if (code == MILLPOND_OK) code = c_wait(writer%handle, wait_target(until), seconds)
        call settle(code, status)
    end subroutine

    subroutine millpond_done(writer, done, status)
        type(millpond_writer), intent(in) :: writer
        logical, intent(out) :: done
        integer, intent(out), optional :: status
        integer(c_int) :: flag
        flag = 0
        call settle(c_done(writer%handle, flag), status)
        done = flag /= 0
    end subroutine

    subroutine millpond_writer_close(writer, status)
        type(millpond_writer), intent(inout) :: writer
        integer, intent(out), optional :: status
        call settle(c_writer_close(writer%handle), status)
        writer = millpond_writer()
    end subroutine
end module
