! Transactions: all that is done through one takes effect together.
module millpond_m_transactions
    use millpond_m_arguments
    use millpond_m_handles
    implicit none
    private
    public :: millpond_transaction_begin, millpond_transaction_write, millpond_claim, millpond_remove, &
              millpond_add_service, millpond_retire_service, millpond_add_server, millpond_retire_server, &
              millpond_transaction_commit, millpond_transaction_abort, millpond_transaction_wait, &
              millpond_transaction_done, millpond_transaction_close

contains

    subroutine millpond_transaction_begin(store, transaction, label, options, status)
        type(millpond_store), intent(in) :: store
        type(millpond_transaction), intent(out) :: transaction
        character(*), intent(in), optional :: label, options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        call options_text(options, text)
        if (present(label)) then
            call settle(c_transaction_begin(store%handle, c_text(label), text, transaction%handle), status)
        else
            call settle(c_transaction_begin(store%handle, options=text, transaction=transaction%handle), &
                        status)
        end if
    end subroutine

    subroutine millpond_transaction_write(transaction, stream, step, writer, status)
        type(millpond_transaction), intent(in) :: transaction
        type(millpond_stream), intent(in) :: stream
        class(*), intent(in) :: step
        type(millpond_writer), intent(out) :: writer
        integer, intent(out), optional :: status
        integer(int64) :: n
        integer :: code
        code = MILLPOND_OK
        call take_integer(step, 'step', n, code)
        if (code == MILLPOND_OK) code = &
            c_transaction_write(transaction%handle, handle_of(stream), n, writer%handle)
        writer%stream = stream
        call settle(code, status)
    end subroutine

    subroutine millpond_claim(transaction, stream, step, found, options, status)
        type(millpond_transaction), intent(in) :: transaction
        type(millpond_stream), intent(in) :: stream
        type(millpond_step), intent(out) :: step
        logical, intent(out) :: found
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        call options_text(options, text)
        call settle(c_claim(transaction%handle, handle_of(stream), text, step%handle), status)
        found = c_associated(step%handle)
    end subroutine

    subroutine millpond_remove(transaction, step, status)
        type(millpond_transaction), intent(in) :: transaction
        type(millpond_step), intent(in) :: step
        integer, intent(out), optional :: status
        call settle(c_remove(transaction%handle, step%handle), status)
    end subroutine

    subroutine millpond_add_service(transaction, name, address, status)
        type(millpond_transaction), intent(in) :: transaction
        character(*), intent(in) :: name, address
        integer, intent(out), optional :: status
        call settle(c_add_service(transaction%handle, c_text(name), c_text(address)), status)
    end subroutine

    subroutine millpond_retire_service(transaction, name, address, status)
        type(millpond_transaction), intent(in) :: transaction
        character(*), intent(in) :: name, address
        integer, intent(out), optional :: status
        call settle(c_retire_service(transaction%handle, c_text(name), c_text(address)), status)
    end subroutine

    subroutine millpond_add_server(transaction, id, status)
        type(millpond_transaction), intent(in) :: transaction
        character(*), intent(in) :: id
        integer, intent(out), optional :: status
        call settle(c_add_server(transaction%handle, c_text(id)), status)
    end subroutine

    subroutine millpond_retire_server(transaction, id, status)
        type(millpond_transaction), intent(in) :: transaction
        character(*), intent(in) :: id
        integer, intent(out), optional :: status
        call settle(c_retire_server(transaction%handle, c_text(id)), status)
    end subroutine

    subroutine millpond_transaction_commit(transaction, status)
        type(millpond_transaction), intent(in) :: transaction
        integer, intent(out), optional :: status
        call settle(c_transaction_commit(transaction%handle), status)
    end subroutine

    subroutine millpond_transaction_abort(transaction, reason, status)
        type(millpond_transaction), intent(in) :: transaction
        character(*), intent(in), optional :: reason
        integer, intent(out), optional :: status
        if (present(reason)) then
            call settle(c_transaction_abort(transaction%handle, c_text(reason)), status)
        else
            call settle(c_transaction_abort(transaction%handle), status)
        end if
    end subroutine

    subroutine millpond_transaction_wait(transaction, until, timeout, status)
        type(millpond_transaction), intent(in) :: transaction
        integer, intent(in), optional :: until
        class(*), intent(in), optional :: timeout
        integer, intent(out), optional :: status
        real(real64) :: seconds
        integer :: code
        code = MILLPOND_OK
        call take_timeout(timeout, seconds, code)
        if (code == MILLPOND_OK) code = c_transaction_wait(transaction%handle, wait_target(until), seconds)
        call settle(code, status)
    end subroutine

    subroutine millpond_transaction_done(transaction, done, status)
        type(millpond_transaction), intent(in) :: transaction
        logical, intent(out) :: done
        integer, intent(out), optional :: status
        integer(c_int) :: flag
        flag = 0
        call settle(c_transaction_done(transaction%handle, flag), status)
        done = flag /= 0
    end subroutine

    subroutine millpond_transaction_close(transaction, status)
        type(millpond_transaction), intent(inout) :: transaction
        integer, intent(out), optional :: status
        call settle(c_transaction_close(transaction%handle), status)
        transaction = millpond_transaction()
    end subroutine
end module
