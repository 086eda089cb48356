! Protect, checkpoint and resume.
!
! The library never sees the program's count of appended rows. It reads and writes one of ours, so that
! the program's can have either kind, and is checked against the array's size first.
module millpond_m_checkpoints
    use millpond_m_arguments
    use millpond_m_handles
    use millpond_m_blocks
    implicit none

    ! A count that the library refuses. It then does all that a failure needs, such as aborting the step.
    integer(int64), parameter :: BAD_COUNT = -1
    integer, parameter :: FAULT_LENGTH = 1024

contains

    subroutine protect_block(stream, name, block, shape, start, halo, status)
        type(millpond_stream), intent(in) :: stream
        character(*), intent(in) :: name
        type(array_block), intent(inout) :: block
        integer(int64), intent(in), optional :: shape(:), start(:)
        integer, intent(in), optional :: halo(:)
        integer, intent(out), optional :: status
        call place(block, name, shape, start, halo)
        if (block%code == MILLPOND_OK) &
            block%code = c_protect(handle_of(stream), c_text(name), block%element, block%ndim, block%shape, &
                                   block%start, block%count, block%halo, block%address)
        if (block%code == MILLPOND_OK) call forget_rows(stream%state, name)
        call settle(block%code, status)
    end subroutine

    subroutine protect_rows(stream, name, block, status, count32, count64)
        type(millpond_stream), intent(in) :: stream
        character(*), intent(in) :: name
        type(array_block), intent(inout) :: block
        integer, intent(out), optional :: status
        integer(int32), pointer, intent(in), optional :: count32
        integer(int64), pointer, intent(in), optional :: count64
        type(protected_rows), pointer :: array
        allocate (array)
        if (present(count32)) array%count32 => count32
        if (present(count64)) array%count64 => count64
        if (.not. (associated(array%count32) .or. associated(array%count64))) &
            call refuse(block%code, '"'//trim(name)//'": `count` is not associated')
        if (block%ndim == 0) call refuse(block%code, '"'//trim(name)//'": a scalar has no rows to append')
        if (block%code == MILLPOND_OK) then
            array%name = trim(name)
            array%address = block%address
            array%rows_max = block%count(1)
            block%code = c_protect_append(handle_of(stream), c_text(name), block%element, &
                                          product(block%count(2:)), c_loc(array%address), c_loc(array%rows))
        end if
        if (block%code == MILLPOND_OK) then
            call forget_rows(stream%state, name)
            array%next => stream%state%appended
            stream%state%appended => array
        else
            deallocate (array)
        end if
        call settle(block%code, status)
    end subroutine

    subroutine millpond_unprotect(stream, name, status)
        type(millpond_stream), intent(in) :: stream
        character(*), intent(in) :: name
        integer, intent(out), optional :: status
        integer :: code
        code = c_unprotect(handle_of(stream), c_text(name))
        if (code == MILLPOND_OK) call forget_rows(stream%state, name)
        call settle(code, status)
    end subroutine

    ! Only once the library has let go of that name.
    subroutine forget_rows(state, name)
        type(stream_state), pointer, intent(in) :: state
        character(*), intent(in) :: name
        type(protected_rows), pointer :: array, before
        before => null()
        array => state%appended
        do while (associated(array))
            if (array%name == name) exit
            before => array
            array => array%next
        end do
        if (.not. associated(array)) return
        if (associated(before)) then
            before%next => array%next
        else
            state%appended => array%next
        end if
        deallocate (array)
    end subroutine

    subroutine millpond_checkpoint(stream, step, status)
        type(millpond_stream), intent(in) :: stream
        class(*), intent(in) :: step
        integer, intent(out), optional :: status
        character(FAULT_LENGTH) :: fault
        integer(int64) :: number
        integer :: code
        code = MILLPOND_OK
        call take_integer(step, 'step', number, code)
        call take_counts(stream, fault)
        if (code == MILLPOND_OK) code = c_checkpoint(handle_of(stream), number)
        call settle(explained(code, fault), status)
    end subroutine

    subroutine millpond_put_protected(writer, status)
        type(millpond_writer), intent(in) :: writer
        integer, intent(out), optional :: status
        character(FAULT_LENGTH) :: fault
        integer :: code
        code = MILLPOND_OK
        if (.not. c_associated(handle_of(writer%stream))) &
            call refuse(code, 'the writer or its store is not open')
        call take_counts(writer%stream, fault)
        if (code == MILLPOND_OK) code = c_put_protected(writer%handle)
        call settle(explained(code, fault), status)
    end subroutine

    subroutine take_counts(stream, fault)
        type(millpond_stream), intent(in) :: stream
        character(*), intent(out) :: fault
        type(protected_rows), pointer :: array
        fault = ''
        array => appended_to(stream)
        do while (associated(array))
            if (associated(array%count32)) array%rows = array%count32
            if (associated(array%count64)) array%rows = array%count64
            if (array%rows < 0 .or. array%rows > array%rows_max) then
                fault = 'the count of "'//array%name//'" is '//trim(decimal(array%rows))// &
                        ', but it was protected with room for '//trim(decimal(array%rows_max))// &
                        '; protect an array again after reallocating it'
                array%rows = BAD_COUNT
            end if
            array => array%next
        end do
    end subroutine

    ! Gives our reason for a BAD_COUNT in place of the library's.
    integer function explained(code, fault)
        integer, intent(in) :: code
        character(*), intent(in) :: fault
        explained = code
        if (code == MILLPOND_ERR_INVALID .and. fault /= '') explained = c_fail(code, c_text(fault))
    end function

    subroutine millpond_checkpoint_wait(stream, until, timeout, status)
        type(millpond_stream), intent(in) :: stream
        integer, intent(in), optional :: until
        class(*), intent(in), optional :: timeout
        integer, intent(out), optional :: status
        real(real64) :: seconds
        integer :: code
        code = MILLPOND_OK
        call take_timeout(timeout, seconds, code)
        if (code == MILLPOND_OK) code = c_checkpoint_wait(handle_of(stream), wait_target(until), seconds)
        call settle(code, status)
    end subroutine

    subroutine millpond_resume(stream, step, status)
        type(millpond_stream), intent(in) :: stream
        class(*), intent(inout) :: step
        integer, intent(out), optional :: status
        character(FAULT_LENGTH) :: fault
        integer(int64) :: number
        integer :: code
        code = MILLPOND_OK
        number = -1
        fault = ''
        call give_integer(number, 'step', step, code)
        if (code == MILLPOND_OK) call plan_counts(stream, fault, code)
        if (code == MILLPOND_OK) code = explained(c_resume(handle_of(stream), number), fault)
        if (code == MILLPOND_OK .and. number >= 0) call give_counts(stream)
        call give_integer(number, 'step', step, code)
        call settle(code, status)
    end subroutine

    ! Sets our counts to the rows that each array is about to get.
    subroutine plan_counts(stream, fault, code)
        type(millpond_stream), intent(in) :: stream
        character(*), intent(inout) :: fault
        integer, intent(out) :: code
        type(protected_rows), pointer :: array, other
        type(c_ptr) :: step
        integer(int64) :: room
        code = MILLPOND_OK
        if (.not. associated(appended_to(stream))) return
        code = c_resume_step(handle_of(stream), step)
        if (.not. c_associated(step)) return
        code = c_step_close(step)
        array => appended_to(stream)
        do while (associated(array))
            ! The resume itself reports a variable that is missing.
            if (c_resume_count(handle_of(stream), c_text(array%name), array%rows) /= MILLPOND_OK) &
                array%rows = 0
            room = array%rows_max
            if (associated(array%count32)) room = min(room, int(huge(array%count32), int64))
            if (array%rows > room) &
                fault = '"'//array%name//'" has '//trim(decimal(array%rows))// &
                        ' rows for this rank, but room for '//trim(decimal(room))// &
                        '; allocate what millpond_resume_count gives, and protect it again'
            other => appended_to(stream)
            do while (.not. associated(other, array))
                if (share_a_count(array, other) .and. array%rows /= other%rows) &
                    fault = '"'//array%name//'" and "'//other%name// &
                            '" share a count, but not their stored length'
                other => other%next
            end do
            if (fault /= '') then
                array%rows = BAD_COUNT
                return
            end if
            array => array%next
        end do
    end subroutine

    logical function share_a_count(a, b)
        type(protected_rows), intent(in) :: a, b
        share_a_count = associated(a%count32, b%count32) .or. associated(a%count64, b%count64)
    end function

    subroutine give_counts(stream)
        type(millpond_stream), intent(in) :: stream
        type(protected_rows), pointer :: array
        array => appended_to(stream)
        do while (associated(array))
            if (associated(array%count32)) array%count32 = int(array%rows, int32)
            if (associated(array%count64)) array%count64 = array%rows
            array => array%next
        end do
    end subroutine

    subroutine millpond_resume_count(stream, name, count, status)
        type(millpond_stream), intent(in) :: stream
        character(*), intent(in) :: name
        class(*), intent(inout) :: count
        integer, intent(out), optional :: status
        integer(int64) :: rows
        integer :: code
        code = c_resume_count(handle_of(stream), c_text(name), rows)
        if (code == MILLPOND_OK) call give_integer(rows, 'count', count, code)
        call settle(code, status)
    end subroutine

    subroutine millpond_resume_step(stream, step, found, status)
        type(millpond_stream), intent(in) :: stream
        type(millpond_step), intent(out) :: step
        logical, intent(out) :: found
        integer, intent(out), optional :: status
        call settle(c_resume_step(handle_of(stream), step%handle), status)
        found = c_associated(step%handle)
    end subroutine
end module
